// The Multicast and Requantize plugins, and their registration.
#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <string_view>

#include "plugin_base.h"

namespace trtamp {
namespace {

struct MulticastSettings {
    int32_t count = 0;  // TensorRT asks for the number of outputs before it shows any input
    int32_t castNarrow = 0;

    bool read(PluginFieldCollection const* given) {
        return readNumber(given, "count", count) && readNumber(given, "cast_narrow", castNarrow) && count > 0;
    }
    std::array<PluginField, 2> fields() const {
        return {PluginField{"count", &count, PluginFieldType::kINT32, 1},
                PluginField{"cast_narrow", &castNarrow, PluginFieldType::kINT32, 1}};
    }
};

// 0 for a type that packs several values in a byte.
int64_t bytesIn(DataType type) {
    switch (type) {
        case DataType::kINT64: return 8;
        case DataType::kINT32: return 4;
        case DataType::kINT8:
        case DataType::kUINT8:
        case DataType::kBOOL:
        case DataType::kFP8: return 1;
        default: return 0;
    }
}

class Multicast final : public Plugin<Multicast, MulticastSettings> {
public:
    static constexpr char kName[] = "Multicast";
    using Plugin::Plugin;

    static bool reads(DataType type) { return floatType(type) || bytesIn(type); }
    int32_t inputCount() const { return mSettings.count; }
    int32_t getNbOutputs() const noexcept override { return mSettings.count; }

    template <typename TypeOf>
    DataType outputType(int32_t output, int32_t inputs, TypeOf typeOf) const {
        if (!floatType(typeOf(output))) return typeOf(output);
        bool present[3] = {};
        for (int32_t index = 0; index < inputs; ++index)
            if (auto const type = floatType(typeOf(index))) present[*type] = true;
        if (present[TRTAMP_FP32] + present[TRTAMP_FP16] + present[TRTAMP_BF16] == 1) return typeOf(output);
        if (!mSettings.castNarrow) return DataType::kFLOAT;
        return present[TRTAMP_FP16] ? DataType::kHALF : DataType::kBF16;
    }

    int32_t getOutputShapes(DimsExprs const* shapes, int32_t inputs, DimsExprs const*, int32_t, DimsExprs* results,
                            int32_t outputs, IExprBuilder&) noexcept override {
        if (inputs != outputs) return -1;
        std::copy_n(shapes, inputs, results);
        return 0;
    }

    int32_t enqueue(PluginTensorDesc const* in, PluginTensorDesc const* out, void const* const* from, void* const* to,
                    void*, cudaStream_t stream) noexcept override {
        TrtampCast casts[TRTAMP_TENSORS_PER_LAUNCH];
        int32_t held = 0;
        for (int32_t index = 0; index < mSettings.count; ++index) {
            auto const type = floatType(in[index].type);
            casts[held++] = {from[index], to[index], volume(in[index].dims) * (type ? 1 : bytesIn(in[index].type)),
                             type.value_or(TRTAMP_BYTES), floatType(out[index].type).value_or(TRTAMP_BYTES)};
            if (held == TRTAMP_TENSORS_PER_LAUNCH || index + 1 == mSettings.count) {
                if (int const error = trtamp_multicast(casts, held, stream)) return error;
                held = 0;
            }
        }
        return 0;
    }
};

struct RequantizeSettings {
    static constexpr std::string_view kRoundings[] = {"half_even", "half_away"};
    float inScale = 1;
    float outScale = 0;  // measured at run time
    TrtampRounding rounding = TRTAMP_HALF_EVEN;

    bool read(PluginFieldCollection const* given) {
        if (PluginField const* field = findField(given, "rounding")) {
            if (field->type != PluginFieldType::kCHAR) return false;
            auto const* text = static_cast<char const*>(field->data);
            std::string_view const name(text, strnlen(text, field->length));  // with or without its terminator
            if (name != kRoundings[0] && name != kRoundings[1]) return false;
            rounding = name == kRoundings[0] ? TRTAMP_HALF_EVEN : TRTAMP_HALF_AWAY;
        }
        return readNumber(given, "in_scale", inScale) && readNumber(given, "out_scale", outScale) &&
               inScale > 0 && outScale >= 0 && std::isfinite(inScale) && std::isfinite(outScale);
    }
    std::array<PluginField, 3> fields() const {
        std::string_view const name = kRoundings[rounding];
        return {PluginField{"in_scale", &inScale, PluginFieldType::kFLOAT32, 1},
                PluginField{"out_scale", &outScale, PluginFieldType::kFLOAT32, 1},
                PluginField{"rounding", name.data(), PluginFieldType::kCHAR, static_cast<int32_t>(name.size())}};
    }
};

class Requantize final : public Plugin<Requantize, RequantizeSettings> {
public:
    static constexpr char kName[] = "Requantize";
    using Plugin::Plugin;

    static bool reads(DataType type) { return floatType(type) || type == DataType::kINT32; }
    int32_t inputCount() const { return 1; }
    int32_t getNbOutputs() const noexcept override { return 2; }

    template <typename TypeOf>
    DataType outputType(int32_t output, int32_t, TypeOf) const {
        return output ? DataType::kFLOAT : DataType::kINT8;
    }

    int32_t getOutputShapes(DimsExprs const* shapes, int32_t inputs, DimsExprs const*, int32_t, DimsExprs* results,
                            int32_t outputs, IExprBuilder&) noexcept override {
        if (inputs != 1 || outputs != 2) return -1;
        results[0] = shapes[0];
        results[1].nbDims = 0;
        return 0;
    }

    size_t getWorkspaceSize(DynamicPluginTensorDesc const*, int32_t, DynamicPluginTensorDesc const*,
                            int32_t) const noexcept override {
        return mSettings.outScale ? 0 : TRTAMP_REQUANTIZE_WORKSPACE_BYTES;
    }

    int32_t enqueue(PluginTensorDesc const* in, PluginTensorDesc const*, void const* const* from, void* const* to,
                    void* workspace, cudaStream_t stream) noexcept override {
        TrtampRequantize const job{from[0],
                                   static_cast<int8_t*>(to[0]),
                                   static_cast<float*>(to[1]),
                                   workspace,
                                   volume(in[0].dims),
                                   floatType(in[0].type).value_or(TRTAMP_INT32),
                                   mSettings.rounding,
                                   mSettings.inScale,
                                   mSettings.outScale};
        return trtamp_requantize(&job, stream);
    }
};

Creator<Multicast, MulticastSettings> multicastCreator;
Creator<Requantize, RequantizeSettings> requantizeCreator;
IPluginCreatorInterface* const creators[] = {&multicastCreator, &requantizeCreator};

#define TRTAMP_TEXT(value) #value
#define TRTAMP_RUNTIME(major) "libnvinfer.so." TRTAMP_TEXT(major)

// Triton only opens a plugin library, so this registers itself: with the TensorRT that is already loaded, and only
// if that is the major version whose headers it was compiled against. It links no TensorRT library.
[[maybe_unused]] bool const registered = [] {
    void* const runtime = dlopen(TRTAMP_RUNTIME(NV_TENSORRT_MAJOR), RTLD_NOW | RTLD_NOLOAD);
    auto const find = runtime ? reinterpret_cast<IPluginRegistry* (*) ()>(dlsym(runtime, "getPluginRegistry")) : nullptr;
    if (find)
        for (IPluginCreatorInterface* creator : creators) find()->registerCreator(*creator, kNamespace);
    return find != nullptr;
}();

}  // namespace
}  // namespace trtamp

// For IPluginRegistry::loadLibrary.
extern "C" void setLoggerFinder(nvinfer1::ILoggerFinder*) {}

extern "C" nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
    count = static_cast<int32_t>(std::size(trtamp::creators));
    return trtamp::creators;
}
