// Chooses among the compiled kernels at run time.
#pragma once

#include "kernels.h"

namespace txl {

// The best that this CPU can run if `name` is null. Null if it can't run the one named.
const Kernels* find_kernels(const char* name);

}  // namespace txl
