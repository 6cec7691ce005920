// The CUDA post-processor: `gate` over all rows, then `suppress` with one block an image.
// The contract is in core/candidates.py.
#include "postprocessing/cuda/gate.cuh"
#include "postprocessing/cuda/suppress.cuh"
