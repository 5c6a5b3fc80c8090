"""Times how fast trtamp reads images and text, beside torchvision's DataLoader and Transformers' tokenizer.

trtamp's time is a whole `calibrate` of a one-node model: it reads, checks and stores every sample, and feeds it once.
The peers only make their batches. Each time is the best of three, so it leaves imports out.
"""

import argparse
import json
import os
import subprocess
import sys
import timeit

BATCH = 32
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def best(work):
    return min(timeit.repeat(work, number=1, repeat=3))


def calibration(signature, data, **options):
    import onnx.parser

    import trtamp

    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 17]> g {signature} {{ y = Size(x) }}')
    seconds = best(lambda: trtamp.calibrate(model, data, **options))
    return {"samples": trtamp.calibrate(model, data, **options).samples, "trtamp": seconds}


def own_images(folder):
    return calibration("(float[N,3,224,224] x) => (int64 y)", folder, preprocess="imagenet")


def own_text(path, tokenizer):
    return calibration("(int64[N,T] x, int64[N,T] mask) => (int64 y)", path, tokenizer=tokenizer)


def peer_images(folder):
    import torch
    from torchvision import datasets, io
    from torchvision.transforms import v2

    steps = [v2.Resize(256), v2.CenterCrop(224), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    transform = v2.Compose([*steps, v2.Normalize(MEAN, STD)])

    def one_pass(decoder, workers):
        images = datasets.ImageFolder(folder, transform, loader=decoder)
        return sum(len(batch) for batch, _ in torch.utils.data.DataLoader(images, BATCH, num_workers=workers))

    decoders = {"Pillow": datasets.folder.pil_loader, "decode_image": lambda path: io.decode_image(path, "RGB")}
    return {
        f"ImageFolder, {name}": min(
            best(lambda d=decoder, w=workers: one_pass(d, w)) for workers in (0, os.cpu_count())
        )
        for name, decoder in decoders.items()
    }


def peer_text(path, tokenizer):
    from transformers import PreTrainedTokenizerFast

    def one_pass():
        encode = PreTrainedTokenizerFast(tokenizer_file=tokenizer, pad_token="[PAD]")
        with open(path, encoding="utf-8") as file:
            texts = [line.split("\t")[0] for line in file]
        for start in range(0, len(texts), BATCH):
            encode(texts[start : start + BATCH], padding=True, truncation=True, max_length=512, return_tensors="np")

    return {"Transformers": best(one_pass)}


def in_child(python, function, *arguments):
    code = f"import json, sys, reading; print(json.dumps(reading.{function}(*sys.argv[1:])))"
    paths = map(os.path.abspath, arguments)
    return json.loads(subprocess.check_output([python, "-c", code, *paths], cwd=os.path.dirname(__file__)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", nargs="*", default=[], help="folders of class folders")
    parser.add_argument("--sentences", nargs="*", default=[], help="TSV files with the text first")
    parser.add_argument("--tokenizer", help="a BERT tokenizer.json")
    parser.add_argument("--peer-python", default=sys.executable, help="has torchvision and transformers")
    options = parser.parse_args()
    if options.sentences and not options.tokenizer:
        parser.error("--sentences needs --tokenizer")
    jobs = [("images", each) for each in options.images]
    jobs += [("text", each, options.tokenizer) for each in options.sentences]
    for kind, *arguments in jobs:
        found = in_child(sys.executable, f"own_{kind}", *arguments)
        found |= in_child(options.peer_python, f"peer_{kind}", *arguments)
        count = found.pop("samples")
        print(f"{arguments[0]}, {count:,} samples:", "; ".join(f"{name} {each:.2f} s" for name, each in found.items()))


if __name__ == "__main__":
    main()
