// Reading arrays of any strides and element type in place.

struct Half { unsigned short bits; };

#ifdef __CUDACC_RTC__
// Spelled out because bare NVRTC has no cuda_fp16.h.
__device__ inline float half_bits_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
#endif

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(Half value) { return half_bits_to_float(value.bits); }

__device__ inline float infinity() { return __uint_as_float(0x7f800000u); }
__device__ inline bool is_finite(float value) { return fabsf(value) < infinity(); }

// In the order of ELEMENT_TYPES in gpu/views.py.
enum ElementType { F32, F16, F64, I64, I32, I16, I8, U64, U32, U16, U8 };

struct View {
    const char* data;  // null where there is no array
    long long strides[3];  // in bytes
    int type;
};

__device__ inline const char* address(const View& view, int i, int j = 0, int k = 0) {
    return view.data + i * view.strides[0] + j * view.strides[1] + k * view.strides[2];
}

// For a type known when compiling: what hot loops use.
template <class T> __device__ inline float load(const char* at) { return widen(*(const T*)at); }

// For a type known when running. Kept out of line, since only rare reads use it.
__device__ __noinline__ double load_any(const char* at, int type) {
    switch (type) {
        case F32: return *(const float*)at;
        case F16: return load<Half>(at);
        case F64: return *(const double*)at;
        case I64: return *(const long long*)at;
        case I32: return *(const int*)at;
        case I16: return *(const short*)at;
        case I8: return *(const signed char*)at;
        case U64: return *(const unsigned long long*)at;
        case U32: return *(const unsigned*)at;
        case U16: return *(const unsigned short*)at;
        default: return *(const unsigned char*)at;
    }
}

__device__ inline double element(const View& view, int i, int j = 0) {
    return load_any(address(view, i, j), view.type);
}

__device__ inline float element32(const View& view, int i, int j, int k) {
    const char* at = address(view, i, j, k);
    return view.type == F32 ? load<float>(at) : view.type == F16 ? load<Half>(at) : (float)load_any(at, view.type);
}
