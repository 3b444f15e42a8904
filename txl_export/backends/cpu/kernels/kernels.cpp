// Compiled once for each instruction set, which TXL_ISA names.
#include "many_streams.h"
#include "ring.h"
#include "widened.h"

#define TXL_QUOTED(name) #name
#define TXL_NAME(name) TXL_QUOTED(name)

namespace txl::isa {

extern const Kernels TXL_ISA;
const Kernels TXL_ISA = {TXL_NAME(TXL_ISA),
                         kMultipliesBfloat16,
                         narrow,
                         multiply,
                         normalize,
                         gate_reset,
                         gate_update,
                         put_key,
                         put_value,
                         remember,
                         attend,
                         attend_each,
                         score_part,
                         mix_part,
                         peak,
                         sum_exp,
                         save_shapes,
                         restore_shapes};

}  // namespace txl::isa
