// TensorRT's headers include this file for two handles. With these, no CUDA toolkit is needed.
#pragma once

using cudaStream_t = struct CUstream_st*;
using cudaEvent_t = struct CUevent_st*;
