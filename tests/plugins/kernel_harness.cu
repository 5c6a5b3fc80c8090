// Runs the kernels' tiles on the host, thread by thread, or the kernels themselves on a GPU inside a CUDA graph.
#include "kernels.cu"

using namespace trtamp;

template <typename Work>
static void eachThread(int64_t count, Work work) {
    for (int64_t tile = 0; tile < tilesIn(count); ++tile)
        for (int thread = 0; thread < kThreads; ++thread) work(tile, thread);
}

extern "C" int host_multicast(TrtampCast const* casts, int32_t count) {
    for (int32_t index = 0; index < count; ++index)
        eachThread(casts[index].count, [&](int64_t tile, int thread) { castTile(casts[index], tile, thread); });
    return 0;
}

extern "C" int host_requantize(TrtampRequantize const* job) {
    float peak = 0;
    if (!job->out_scale)
        eachThread(job->count, [&](int64_t tile, int thread) { peak = fmaxf(peak, peakOfTile(*job, tile, thread)); });
    *job->scale = job->out_scale ? job->out_scale : scaleFor(peak);
    eachThread(job->count, [&](int64_t tile, int thread) { requantizeTile(*job, *job->scale, tile, thread); });
    return 0;
}

extern "C" void host_cast_tile(TrtampCast const* cast, int64_t tile) {
    for (int thread = 0; thread < kThreads; ++thread) castTile(*cast, tile, thread);
}

// Capture fails if the work allocates or waits.
template <typename Work>
static int inGraph(Work work) {
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t instance;
    int error = cudaStreamCreate(&stream);
    if (error || (error = cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal))) return error;
    int const launched = work(stream);
    if ((error = cudaStreamEndCapture(stream, &graph)) || (error = launched)) return error;
    if ((error = cudaGraphInstantiate(&instance, graph, 0)) || (error = cudaGraphLaunch(instance, stream))) return error;
    error = cudaStreamSynchronize(stream);
    cudaGraphExecDestroy(instance);
    cudaGraphDestroy(graph);
    cudaStreamDestroy(stream);
    return error;
}

extern "C" int device_multicast(TrtampCast const* casts, int32_t count) {
    return inGraph([&](cudaStream_t stream) { return trtamp_multicast(casts, count, stream); });
}

extern "C" int device_requantize(TrtampRequantize const* job) {
    return inGraph([&](cudaStream_t stream) { return trtamp_requantize(job, stream); });
}

// Pinned memory, which both NumPy and the kernels can address.
extern "C" void* device_allocate(size_t bytes) {
    void* memory = nullptr;
    return cudaMallocHost(&memory, bytes) ? nullptr : memory;
}

extern "C" void device_free(void* memory) { cudaFreeHost(memory); }
