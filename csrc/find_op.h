#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace tanhexp {

// An op that _ops.py has defined, by its full name.
inline c10::OperatorHandle find_op(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
}

}  // namespace tanhexp
