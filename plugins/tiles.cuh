// What one thread does to one tile of a tensor. It also compiles for the host, where tests run it against NumPy.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cfloat>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "trtamp_kernels.h"

#define TRTAMP_INLINE __host__ __device__ __forceinline__

namespace trtamp {

constexpr int kThreads = 256;
constexpr int kPerThread = 16;
constexpr int64_t kTile = kThreads * kPerThread;

TRTAMP_INLINE int64_t tilesIn(int64_t count) { return (count + kTile - 1) / kTile; }

template <typename T, int N>
struct alignas(sizeof(T) * N) Pack {
    T values[N];
};

// Elements in a 16-byte access of the wider of two types.
template <typename A, typename B>
constexpr int kLanes = 16 / (sizeof(A) > sizeof(B) ? sizeof(A) : sizeof(B));

template <int N, typename T>
TRTAMP_INLINE bool packs(T const* pointer) {
    return reinterpret_cast<uintptr_t>(pointer) % sizeof(Pack<T, N>) == 0;
}

// to[i] = convert(from[i]) for this thread's share of a tile. With a null `to`, the values are only visited.
template <typename From, typename To, typename Convert>
TRTAMP_INLINE void mapTile(From const* from, To* to, int64_t count, int64_t tile, int thread, Convert&& convert) {
    constexpr int lanes = kLanes<From, To>, rounds = kPerThread / lanes;
    int64_t const first = tile * kTile;
    if (first + kTile > count || !packs<lanes>(from) || !packs<lanes>(to)) {
        for (int64_t index = first + thread; index < count && index < first + kTile; index += kThreads) {
            To const value = convert(from[index]);
            if (to) to[index] = value;
        }
        return;
    }
    Pack<From, lanes> loaded[rounds];  // all loads are in flight before the first is used
    for (int round = 0; round < rounds; ++round)
        loaded[round] = reinterpret_cast<Pack<From, lanes> const*>(from + first)[round * kThreads + thread];
    for (int round = 0; round < rounds; ++round) {
        Pack<To, lanes> result;
        for (int lane = 0; lane < lanes; ++lane) result.values[lane] = convert(loaded[round].values[lane]);
        if (to) reinterpret_cast<Pack<To, lanes>*>(to + first)[round * kThreads + thread] = result;
    }
}

// Calls visit with a value of the C++ type that a TrtampType names.
template <typename Visit>
TRTAMP_INLINE void withFloatType(int32_t type, Visit&& visit) {
    if (type == TRTAMP_FP16) visit(__half{});
    else if (type == TRTAMP_BF16) visit(__nv_bfloat16{});
    else visit(float{});
}

template <typename Visit>
TRTAMP_INLINE void withInputType(int32_t type, Visit&& visit) {
    if (type == TRTAMP_INT32) visit(int32_t{});
    else withFloatType(type, visit);
}

template <typename From, typename To>
TRTAMP_INLINE void castTileAs(TrtampCast const& cast, int64_t tile, int thread) {
    mapTile(static_cast<From const*>(cast.from), static_cast<To*>(cast.to), cast.count, tile, thread, [](From value) {
        if constexpr (std::is_same_v<From, To>) return value;
        else return static_cast<To>(static_cast<float>(value));
    });
}

TRTAMP_INLINE void castTile(TrtampCast const& cast, int64_t tile, int thread) {
    if (cast.from_type == TRTAMP_BYTES) return castTileAs<uint8_t, uint8_t>(cast, tile, thread);
    withFloatType(cast.from_type, [&](auto from) {
        withFloatType(cast.to_type, [&](auto to) { castTileAs<decltype(from), decltype(to)>(cast, tile, thread); });
    });
}

// The largest |x * in_scale| in this thread's share of a tile.
TRTAMP_INLINE float peakOfTile(TrtampRequantize const& job, int64_t tile, int thread) {
    float peak = 0;
    withInputType(job.type, [&](auto kind) {
        using T = decltype(kind);
        mapTile(static_cast<T const*>(job.x), static_cast<int8_t*>(nullptr), job.count, tile, thread, [&](T value) {
            peak = fmaxf(peak, fabsf(static_cast<float>(value)));
            return int8_t{};
        });
    });
    return fabsf(peak * job.in_scale);
}

TRTAMP_INLINE float scaleFor(float peak) { return fminf(fmaxf(peak / 127.0f, FLT_MIN), FLT_MAX); }

// Clips to [least, 127] steps and divides by the scale, with the bits of a division, which on a GPU takes many
// instructions. A product with the rounded reciprocal, corrected once by its remainder, is the rounded quotient
// wherever nothing overflows or underflows. A power of two keeps the scale away from both ends.
struct Steps {
    float shift, scale, reciprocal, low, high;

    TRTAMP_INLINE Steps(float given, float least)
        : shift(given < 1 ? 0x1p40f : 0x1p-40f), scale(given * shift), reciprocal(1 / scale), low(least * scale),
          high(127 * scale) {}

    TRTAMP_INLINE float operator()(float real) const {
        float const held = fminf(fmaxf(real * shift, low), high), rough = held * reciprocal;
        return fmaf(fmaf(-rough, scale, held), reciprocal, rough);
    }
};

// Adding 1.5 * 2^23 rounds, and leaves the integer in the lowest bits.
TRTAMP_INLINE int8_t halfEven(float steps) {
    float const sum = steps + 0x1.8p23f;
    int32_t bits;
    memcpy(&bits, &sum, sizeof bits);
    return static_cast<int8_t>(bits);
}

TRTAMP_INLINE int8_t halfAway(float steps) { return static_cast<int8_t>(steps + copysignf(0.5f, steps)); }

TRTAMP_INLINE void requantizeTile(TrtampRequantize const& job, float scale, int64_t tile, int thread) {
    bool const away = job.rounding == TRTAMP_HALF_AWAY;
    Steps const steps(scale, away ? -127 : -128);
    withInputType(job.type, [&](auto kind) {
        using T = decltype(kind);
        auto const* x = static_cast<T const*>(job.x);
        auto const exact = [&](T value) { return steps(static_cast<float>(value) * job.in_scale); };
        if (away) mapTile(x, job.y, job.count, tile, thread, [&](T value) { return halfAway(exact(value)); });
        else mapTile(x, job.y, job.count, tile, thread, [&](T value) { return halfEven(exact(value)); });
    });
}

}  // namespace trtamp
