// What both plugins share: TensorRT's IPluginV3 plumbing, for 10.3 and later.
#pragma once

#include <NvInferRuntime.h>

#include <array>
#include <cstring>
#include <new>
#include <optional>

#include "trtamp_kernels.h"

namespace trtamp {

using namespace nvinfer1;

constexpr char kVersion[] = "1";
constexpr char kNamespace[] = "trtamp";

inline std::optional<TrtampType> floatType(DataType type) {
    if (type == DataType::kFLOAT) return TRTAMP_FP32;
    if (type == DataType::kHALF) return TRTAMP_FP16;
    if (type == DataType::kBF16) return TRTAMP_BF16;
    return std::nullopt;
}

inline int64_t volume(Dims const& dims) {
    int64_t count = 1;
    for (int32_t axis = 0; axis < dims.nbDims; ++axis) count *= dims.d[axis];
    return count;
}

// The ONNX parser passes an attribute that the node lacks as a field with no data, or not at all.
inline PluginField const* findField(PluginFieldCollection const* given, char const* name) {
    for (int32_t index = 0; given && index < given->nbFields; ++index) {
        PluginField const& field = given->fields[index];
        if (field.name && field.data && field.length > 0 && !std::strcmp(field.name, name)) return &field;
    }
    return nullptr;
}

// Leaves `value` alone if the field is absent. False if it is there and not a number.
template <typename T>
bool readNumber(PluginFieldCollection const* given, char const* name, T& value) {
    PluginField const* field = findField(given, name);
    if (!field) return true;
    auto const read = [&](auto stored) {
        std::memcpy(&stored, field->data, sizeof stored);  // a serialized field need not be aligned
        value = static_cast<T>(stored);
        return true;
    };
    if (field->type == PluginFieldType::kFLOAT32) return read(float{});
    if (field->type == PluginFieldType::kINT32) return read(int32_t{});
    return field->type == PluginFieldType::kINT64 && read(int64_t{});
}

// Self has kName, a Settings that it is constructed from, and Settings::fields(), which point into those settings.
template <typename Self, typename Settings>
class Plugin : public IPluginV3, public IPluginV3OneCore, public IPluginV3OneBuild, public IPluginV3OneRuntime {
public:
    explicit Plugin(Settings const& settings) : mSettings(settings) {}

    IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
        if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
        if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
        return static_cast<IPluginV3OneCore*>(this);
    }
    IPluginV3* clone() noexcept override { return new (std::nothrow) Self(mSettings); }
    IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }

    char const* getPluginName() const noexcept override { return Self::kName; }
    char const* getPluginVersion() const noexcept override { return kVersion; }
    char const* getPluginNamespace() const noexcept override { return kNamespace; }

    int32_t configurePlugin(DynamicPluginTensorDesc const*, int32_t, DynamicPluginTensorDesc const*,
                            int32_t) noexcept override {
        return 0;
    }
    int32_t onShapeChange(PluginTensorDesc const*, int32_t, PluginTensorDesc const*, int32_t) noexcept override {
        return 0;
    }

    // Any layout would do, if inputs and outputs agreed; the linear one is all that every type has.
    bool supportsFormatCombination(int32_t position, DynamicPluginTensorDesc const* all, int32_t inputs,
                                   int32_t) noexcept override {
        PluginTensorDesc const& tensor = all[position].desc;
        if (tensor.format != TensorFormat::kLINEAR) return false;
        if (position < inputs) return Self::reads(tensor.type);
        auto const typeOf = [all](int32_t index) { return all[index].desc.type; };
        return tensor.type == static_cast<Self const*>(this)->outputType(position - inputs, inputs, typeOf);
    }

    int32_t getOutputDataTypes(DataType* types, int32_t outputs, DataType const* given,
                               int32_t inputs) const noexcept override {
        auto const& self = *static_cast<Self const*>(this);
        if (inputs != self.inputCount() || outputs != getNbOutputs()) return -1;
        for (int32_t index = 0; index < inputs; ++index)
            if (!Self::reads(given[index])) return -1;
        for (int32_t index = 0; index < outputs; ++index)
            types[index] = self.outputType(index, inputs, [given](int32_t input) { return given[input]; });
        return 0;
    }

    PluginFieldCollection const* getFieldsToSerialize() noexcept override {
        mFields = mSettings.fields();
        mCollection.nbFields = static_cast<int32_t>(mFields.size());
        mCollection.fields = mFields.data();
        return &mCollection;
    }

protected:
    Settings const mSettings;

private:
    decltype(Settings{}.fields()) mFields;
    PluginFieldCollection mCollection{};
};

template <typename Made, typename Settings>
class Creator : public IPluginCreatorV3One {
public:
    Creator() : mFields(Settings{}.fields()) {
        for (PluginField& field : mFields) field.data = nullptr;
        mCollection.nbFields = static_cast<int32_t>(mFields.size());
        mCollection.fields = mFields.data();
    }

    IPluginV3* createPlugin(char const*, PluginFieldCollection const* given, TensorRTPhase) noexcept override {
        Settings settings;
        return settings.read(given) ? new (std::nothrow) Made(settings) : nullptr;
    }
    PluginFieldCollection const* getFieldNames() noexcept override { return &mCollection; }
    char const* getPluginName() const noexcept override { return Made::kName; }
    char const* getPluginVersion() const noexcept override { return kVersion; }
    char const* getPluginNamespace() const noexcept override { return kNamespace; }

private:
    decltype(Settings{}.fields()) mFields;
    PluginFieldCollection mCollection{};
};

}  // namespace trtamp
