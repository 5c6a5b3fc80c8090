"""The benchmark's steps that need PyTorch or ModelOpt. They run in an environment of their own.

peer.py export MODEL SOURCE FOLDER    write MODEL.onnx and its data; SOURCE is images or sentences
peer.py convert MODEL PRECISION FOLDER    run ModelOpt with its defaults
"""

import sys
from pathlib import Path

import numpy as np

CALIBRATION_SAMPLES, MOST_EVALUATION_SAMPLES, TOKENS = 256, 600, 48
IMAGE_MODELS = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv3": "mobilenetv3_large_100.ra_in1k",
    "vit_small": "vit_small_patch16_224.augreg_in21k_ft_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
    "convnext_atto": "convnext_atto.d2_in1k",
    "swin_tiny": "swin_tiny_patch4_window7_224.ms_in1k",
}
TEXT_MODELS = {
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "AutoModelForSequenceClassification"),
    "t5_encoder": ("google/flan-t5-base", "T5EncoderModel"),
}


def drawn(items):
    if len(items) < CALIBRATION_SAMPLES + 8:
        sys.exit(f"The benchmark needs at least {CALIBRATION_SAMPLES + 8} samples, and there are {len(items)}.")
    order = np.random.default_rng(0).permutation(len(items))[: CALIBRATION_SAMPLES + MOST_EVALUATION_SAMPLES]
    return [items[index] for index in order]


def image_model(name, folder):
    import timm
    from PIL import Image, ImageOps

    model = timm.create_model(IMAGE_MODELS[name], pretrained=True)
    files = drawn(sorted(each for each in Path(folder).rglob("*") if each.suffix.lower() in (".jpg", ".jpeg", ".png")))
    pixels = np.stack([ImageOps.fit(Image.open(each).convert("RGB"), (224, 224)) for each in files]) / np.float32(255)
    pixels = (pixels - np.float32(model.pretrained_cfg["mean"])) / np.float32(model.pretrained_cfg["std"])
    return model, {"image": np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))}, [each.stem for each in files]


def text_model(name, file):
    import torch
    import transformers

    repository, head = TEXT_MODELS[name]

    class Wrapped(torch.nn.Module):
        def __init__(self):
            super().__init__()
            load = getattr(transformers, head).from_pretrained
            self.model = load(repository, attn_implementation="eager", dtype=torch.float32)

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]

    rows = drawn([line.partition("\t") for line in Path(file).read_text("utf-8-sig").splitlines() if line.strip()])
    tokenize = transformers.AutoTokenizer.from_pretrained(repository)
    batch = tokenize(
        [row[0] for row in rows], padding="max_length", truncation=True, max_length=TOKENS, return_tensors="np"
    )
    return Wrapped(), {key: batch[key] for key in ("input_ids", "attention_mask")}, [row[2].strip() for row in rows]


def export(name, source, folder):
    import torch

    model, arrays, labels = (image_model if name in IMAGE_MODELS else text_model)(name, source)
    np.savez(folder / f"{name}.calibration.npz", **{key: each[:CALIBRATION_SAMPLES] for key, each in arrays.items()})
    np.savez(folder / f"{name}.evaluation.npz", **{key: each[CALIBRATION_SAMPLES:] for key, each in arrays.items()})
    if all(map(str.isdecimal, labels)):
        np.save(folder / f"{name}.labels.npy", np.array(labels[CALIBRATION_SAMPLES:], int))
    free = {0: "batch"} if name in IMAGE_MODELS else {0: "batch", 1: "tokens"}
    example = tuple(torch.tensor(each[:2]) for each in arrays.values())
    names = {"input_names": list(arrays), "output_names": ["out"], "dynamic_axes": dict.fromkeys(arrays, free)}
    torch.onnx.export(model.eval(), example, folder / f"{name}.onnx", opset_version=17, dynamo=False, **names)


def convert(name, precision, folder):
    source, target = str(folder / f"{name}.onnx"), str(folder / f"{name}.modelopt-{precision}.onnx")
    arrays = dict(np.load(folder / f"{name}.calibration.npz"))
    if precision == "fp16":
        import onnx
        from modelopt.onnx.autocast import convert_to_mixed_precision

        np.savez(batch := f"{target}.npz", **{key: each[:8] for key, each in arrays.items()})  # it takes one batch
        onnx.save(
            convert_to_mixed_precision(source, keep_io_types=True, calibration_data=batch, providers=["cpu"]), target
        )
    else:
        from modelopt.onnx.quantization import quantize

        shapes = ",".join(f"{key}:{'x'.join(map(str, (8, *each.shape[1:])))}" for key, each in arrays.items())
        data = {"calibration_data": arrays, "calibration_shapes": shapes, "calibration_eps": ["cpu"]}
        quantize(source, quantize_mode=precision, output_path=target, **data)


if __name__ == "__main__":
    step, model_name, argument, work = sys.argv[1:]
    {"export": export, "convert": convert}[step](model_name, argument, Path(work))
