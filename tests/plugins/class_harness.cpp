// Loads the plugin library as TensorRT does, and drives each plugin through create, types, shapes, serialize and clone.
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

using namespace nvinfer1;
using D = DataType;
using Types = std::vector<DataType>;
using Owned = std::unique_ptr<IPluginV3>;

#define CHECK(condition) \
    if (!(condition)) std::printf("line %d: %s\n", __LINE__, #condition), std::exit(1)

// The plugins only pass dimensions on, so these need no behaviour.
struct Dimension : IDimensionExpr {};
struct Expressions : IExprBuilder {};

template <typename Capability>
Capability& as(Owned const& plugin, PluginCapabilityType type) {
    return *static_cast<Capability*>(plugin->getCapabilityInterface(type));
}
IPluginV3OneBuild& build(Owned const& plugin) { return as<IPluginV3OneBuild>(plugin, PluginCapabilityType::kBUILD); }
IPluginV3OneRuntime& runtime(Owned const& plugin) { return as<IPluginV3OneRuntime>(plugin, PluginCapabilityType::kRUNTIME); }

Owned create(IPluginCreatorV3One& creator, std::vector<PluginField> fields, TensorRTPhase phase = TensorRTPhase::kBUILD) {
    PluginFieldCollection const given{static_cast<int32_t>(fields.size()), fields.data()};
    return Owned(creator.createPlugin("node", &given, phase));
}

std::vector<std::string> serialized(Owned const& plugin) {
    std::vector<std::string> values;
    PluginFieldCollection const& stored = *runtime(plugin).getFieldsToSerialize();
    for (int32_t index = 0; index < stored.nbFields; ++index) {
        PluginField const& field = stored.fields[index];
        values.emplace_back(static_cast<char const*>(field.data), field.length * (field.type == PluginFieldType::kCHAR ? 1 : 4));
    }
    return values;
}

// A clone, a context's copy and a deserialized one must all outlive the original and equal it.
void checkCopies(IPluginCreatorV3One& creator, Owned plugin) {
    auto const expected = serialized(plugin);
    PluginFieldCollection const& stored = *runtime(plugin).getFieldsToSerialize();
    std::vector<PluginField> fields(stored.fields, stored.fields + stored.nbFields);
    for (size_t index = 0; index < fields.size(); ++index) {
        CHECK(!std::strcmp(fields[index].name, creator.getFieldNames()->fields[index].name));
        fields[index].data = expected[index].data();
    }
    Owned const copies[] = {Owned(plugin->clone()), Owned(runtime(plugin).attachToContext(nullptr)), create(creator, fields, TensorRTPhase::kRUNTIME)};
    plugin.reset();
    for (Owned const& copy : copies) {
        CHECK(copy && serialized(copy) == expected);
        auto const& core = as<IPluginV3OneCore>(copy, PluginCapabilityType::kCORE);
        CHECK(!std::strcmp(core.getPluginName(), creator.getPluginName()) && !std::strcmp(core.getPluginNamespace(), "trtamp"));
    }
}

// Empty if the plugin refuses the inputs. Format negotiation must accept exactly these types.
Types outputTypes(Owned const& plugin, Types const& inputs) {
    int32_t const count = inputs.size();
    Types outputs(build(plugin).getNbOutputs());
    if (build(plugin).getOutputDataTypes(outputs.data(), outputs.size(), inputs.data(), count)) return {};
    std::vector<DynamicPluginTensorDesc> all(count + outputs.size());
    for (int32_t position = 0; position < static_cast<int32_t>(all.size()); ++position) {
        PluginTensorDesc& tensor = all[position].desc;
        auto const supported = [&] { return build(plugin).supportsFormatCombination(position, all.data(), count, outputs.size()); };
        D const wanted = position < count ? inputs[position] : outputs[position - count];
        tensor.format = TensorFormat::kLINEAR;
        tensor.type = wanted == D::kFLOAT ? D::kHALF : D::kFLOAT;
        CHECK(position < count || !supported());
        tensor.type = wanted;
        tensor.format = TensorFormat::kHWC8;
        CHECK(!supported());
        tensor.format = TensorFormat::kLINEAR;
        CHECK(supported());
    }
    return outputs;
}

void checkMulticast(IPluginCreatorV3One& creator) {
    auto const make = [&](int32_t count, int32_t narrow) {
        return create(creator, {{"count", &count, PluginFieldType::kINT32, 1}, {"cast_narrow", &narrow, PluginFieldType::kINT32, 1}});
    };
    CHECK(!create(creator, {}));
    CHECK((outputTypes(make(2, 0), {D::kHALF, D::kFLOAT}) == Types{D::kFLOAT, D::kFLOAT}));
    CHECK((outputTypes(make(2, 1), {D::kFLOAT, D::kHALF}) == Types{D::kHALF, D::kHALF}));
    CHECK((outputTypes(make(2, 1), {D::kFLOAT, D::kBF16}) == Types{D::kBF16, D::kBF16}));
    CHECK((outputTypes(make(2, 0), {D::kBF16, D::kHALF}) == Types{D::kFLOAT, D::kFLOAT}));
    CHECK((outputTypes(make(2, 1), {D::kBF16, D::kHALF}) == Types{D::kHALF, D::kHALF}));
    CHECK((outputTypes(make(3, 0), {D::kINT32, D::kHALF, D::kBOOL}) == Types{D::kINT32, D::kHALF, D::kBOOL}));
    CHECK(outputTypes(make(2, 0), {D::kINT4, D::kHALF}).empty() && outputTypes(make(2, 0), {D::kHALF}).empty());

    Dimension first, second;
    Expressions expressions;
    DimsExprs const inputs[] = {{2, {&first, &second}}, {1, {&second}}};
    DimsExprs outputs[2]{};
    CHECK(!build(make(2, 0)).getOutputShapes(inputs, 2, nullptr, 0, outputs, 2, expressions));
    CHECK(outputs[0].nbDims == 2 && outputs[0].d[1] == &second && outputs[1].nbDims == 1 && outputs[1].d[0] == &second);

    PluginTensorDesc const empty{Dims{2, {0, 8}}, D::kHALF, TensorFormat::kLINEAR, 1};
    void* nothing = nullptr;
    CHECK(!runtime(make(1, 0)).enqueue(&empty, &empty, &nothing, &nothing, nullptr, nullptr));  // launches nothing
    checkCopies(creator, make(5, 1));
}

void checkRequantize(IPluginCreatorV3One& creator) {
    float const in = 0.25f, out = 3, negative = -1;
    auto const calibrated = [&](char const* rounding, float const* scale) {
        int32_t const length = std::strlen(rounding) + 1;
        return create(creator, {{"in_scale", &in, PluginFieldType::kFLOAT32, 1}, {"out_scale", scale, PluginFieldType::kFLOAT32, 1}, {"rounding", rounding, PluginFieldType::kCHAR, length}});
    };
    CHECK(!calibrated("nearest", &out) && !calibrated("half_away", &negative));
    Owned const measuring = calibrated("half_even", nullptr);
    for (D type : {D::kINT32, D::kFLOAT, D::kHALF, D::kBF16}) CHECK((outputTypes(measuring, {type}) == Types{D::kINT8, D::kFLOAT}));
    CHECK(outputTypes(measuring, {D::kINT64}).empty());
    CHECK(build(measuring).getWorkspaceSize(nullptr, 1, nullptr, 2) > 0);
    CHECK(build(calibrated("half_away", &out)).getWorkspaceSize(nullptr, 1, nullptr, 2) == 0);

    Dimension size;
    Expressions expressions;
    DimsExprs const input{1, {&size}};
    DimsExprs outputs[2]{{7, {}}, {7, {}}};
    CHECK(!build(measuring).getOutputShapes(&input, 1, nullptr, 0, outputs, 2, expressions));
    CHECK(outputs[0].nbDims == 1 && outputs[0].d[0] == &size && outputs[1].nbDims == 0);

    auto const stored = serialized(calibrated("half_away", &out));
    CHECK(!std::memcmp(stored[0].data(), &in, 4) && !std::memcmp(stored[1].data(), &out, 4) && stored[2] == "half_away");
    checkCopies(creator, calibrated("half_away", &out));
    checkCopies(creator, create(creator, {}));
}

int main(int, char** arguments) {
    void* const library = dlopen(arguments[1], RTLD_NOW | RTLD_LOCAL);
    CHECK(library && dlsym(library, "setLoggerFinder"));
    int32_t count = 0;
    auto const creators = reinterpret_cast<IPluginCreatorInterface* const* (*) (int32_t&)>(dlsym(library, "getCreators"))(count);
    CHECK(count == 2);
    checkMulticast(*static_cast<IPluginCreatorV3One*>(creators[0]));
    checkRequantize(*static_cast<IPluginCreatorV3One*>(creators[1]));
    std::puts("all checks hold");
}
