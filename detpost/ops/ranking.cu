// The kernels behind ranking.py.
#include "ops/argmax.cuh"
#include "ops/nms.cuh"
#include "ops/top_k.cuh"
