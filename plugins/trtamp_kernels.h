/* The C interface of trtamp's CUDA kernels. It needs no TensorRT.
 *
 * Pointers are device pointers, aligned only to their element type. No call allocates or waits, so each can be
 * captured in a CUDA graph. Each returns a cudaError_t; 0 is success.
 */
#ifndef TRTAMP_KERNELS_H
#define TRTAMP_KERNELS_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* TRTAMP_BYTES is any other type: it is copied, and counted in bytes. */
typedef enum { TRTAMP_FP32, TRTAMP_FP16, TRTAMP_BF16, TRTAMP_INT32, TRTAMP_BYTES } TrtampType;
typedef enum { TRTAMP_HALF_EVEN, TRTAMP_HALF_AWAY } TrtampRounding;

#define TRTAMP_TENSORS_PER_LAUNCH 64
#define TRTAMP_REQUANTIZE_WORKSPACE_BYTES 4096

typedef struct {
    void const* from;
    void* to;
    int64_t count;
    int32_t from_type; /* a TrtampType: the two are both float types, or both TRTAMP_BYTES */
    int32_t to_type;
} TrtampCast;

typedef struct {
    void const* x;
    int8_t* y;
    float* scale;    /* receives the scale that was used */
    void* workspace; /* TRTAMP_REQUANTIZE_WORKSPACE_BYTES, needed only to measure the scale */
    int64_t count;
    int32_t type;     /* a TrtampType other than TRTAMP_BYTES */
    int32_t rounding; /* a TrtampRounding */
    float in_scale;
    float out_scale; /* 0 measures it on the device: max|x * in_scale| / 127 */
} TrtampRequantize;

int trtamp_multicast(TrtampCast const* casts, int32_t count, void* stream);
int trtamp_requantize(TrtampRequantize const* job, void* stream);

#ifdef __cplusplus
}
#endif
#endif
