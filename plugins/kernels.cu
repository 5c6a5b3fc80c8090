// Spreads tiles over the GPU. Compile without fast math: results must equal NumPy's bit for bit.
#include <cuda_runtime.h>

#include <algorithm>

#include "tiles.cuh"

namespace trtamp {
namespace {

constexpr int64_t kMostBlocks = 1 << 30;
constexpr int64_t kMostPartials = TRTAMP_REQUANTIZE_WORKSPACE_BYTES / sizeof(float);
constexpr int64_t kTilesForOneBlock = 4;  // a guess at where a second launch starts to pay

struct Casts {
    TrtampCast items[TRTAMP_TENSORS_PER_LAUNCH];
    int64_t tiles;
};

__global__ void __launch_bounds__(kThreads) multicast(__grid_constant__ Casts const casts) {
    for (int64_t tile = blockIdx.x; tile < casts.tiles; tile += gridDim.x) {
        int item = 0;
        int64_t local = tile;
        while (local >= tilesIn(casts.items[item].count)) local -= tilesIn(casts.items[item++].count);
        castTile(casts.items[item], local, threadIdx.x);
    }
}

// Every thread of the block gets the result. Call it once in a kernel.
__device__ float blockMax(float value) {
    __shared__ float warps[kThreads / 32];
    for (int distance = 16; distance; distance /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, distance));
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    for (float other : warps) value = fmaxf(value, other);
    return value;
}

__device__ float peakOfBlock(TrtampRequantize const& job) {
    float peak = 0;
    for (int64_t tile = blockIdx.x; tile < tilesIn(job.count); tile += gridDim.x)
        peak = fmaxf(peak, peakOfTile(job, tile, threadIdx.x));
    return peak;
}

// One result for each block, so that the workspace needs no clearing and no atomics.
__global__ void __launch_bounds__(kThreads) measure(TrtampRequantize const job) {
    float const peak = blockMax(peakOfBlock(job));
    if (threadIdx.x == 0) static_cast<float*>(job.workspace)[blockIdx.x] = peak;
}

// With no scale and no partial peaks, the grid is one block that measures the tensor itself.
__global__ void __launch_bounds__(kThreads) requantize(TrtampRequantize const job, int partials) {
    float scale = job.out_scale;
    if (scale == 0) {
        float peak = partials ? 0 : peakOfBlock(job);
        for (int index = threadIdx.x; index < partials; index += kThreads)
            peak = fmaxf(peak, static_cast<float const*>(job.workspace)[index]);
        scale = scaleFor(blockMax(peak));
    }
    if (blockIdx.x == 0 && threadIdx.x == 0) *job.scale = scale;
    // Backwards, since the end of the tensor is what measuring left in the cache.
    for (int64_t tile = tilesIn(job.count) - 1 - blockIdx.x; tile >= 0; tile -= gridDim.x)
        requantizeTile(job, scale, tile, threadIdx.x);
}

bool isFloat(int32_t type) { return type >= TRTAMP_FP32 && type <= TRTAMP_BF16; }

bool isValid(TrtampCast const& cast) {
    bool const copies = cast.from_type == TRTAMP_BYTES && cast.to_type == TRTAMP_BYTES;
    return cast.count >= 0 && (copies || (isFloat(cast.from_type) && isFloat(cast.to_type)));
}

unsigned blocksFor(int64_t tiles, int64_t most) { return static_cast<unsigned>(std::clamp<int64_t>(tiles, 1, most)); }

}  // namespace
}  // namespace trtamp

extern "C" int trtamp_multicast(TrtampCast const* items, int32_t count, void* stream) {
    using namespace trtamp;
    if (count < 0 || !std::all_of(items, items + count, isValid)) return cudaErrorInvalidValue;
    for (int32_t first = 0; first < count; first += TRTAMP_TENSORS_PER_LAUNCH) {
        Casts casts{};
        for (int32_t index = 0; index < std::min(count - first, TRTAMP_TENSORS_PER_LAUNCH); ++index) {
            casts.items[index] = items[first + index];
            casts.tiles += tilesIn(casts.items[index].count);
        }
        if (!casts.tiles) continue;
        multicast<<<blocksFor(casts.tiles, kMostBlocks), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(casts);
        if (cudaError_t const error = cudaGetLastError()) return error;
    }
    return cudaSuccess;
}

extern "C" int trtamp_requantize(TrtampRequantize const* job, void* stream) {
    using namespace trtamp;
    int64_t const tiles = tilesIn(job->count);
    bool const measures = job->out_scale == 0, twoPasses = measures && tiles > kTilesForOneBlock;
    bool const typed = isFloat(job->type) || job->type == TRTAMP_INT32;
    if (job->count < 0 || !typed || !(job->out_scale >= 0) || !job->scale || (twoPasses && !job->workspace))
        return cudaErrorInvalidValue;
    auto const queue = static_cast<cudaStream_t>(stream);
    unsigned const partials = twoPasses ? blocksFor(tiles, kMostPartials) : 0;
    if (twoPasses) measure<<<partials, kThreads, 0, queue>>>(*job);
    // Each block reads all the partial peaks, so a measured tensor gets fewer blocks.
    unsigned const blocks = blocksFor(tiles, twoPasses ? 4 * kMostPartials : measures ? 1 : kMostBlocks);
    requantize<<<blocks, kThreads, 0, queue>>>(*job, static_cast<int>(partials));
    return cudaGetLastError();
}
