"""The side of the Triton tests that needs tritonclient. It runs in that package's own environment.

triton_client.py parse CONFIG...    print each config as JSON, once Triton's schema has read it
triton_client.py ask FOLDER MODEL PROTOCOL PORT THREADS    send each FOLDER/N.npz, and write N.out.npz or N.error
"""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from google.protobuf import json_format, text_format
from tritonclient import grpc, http
from tritonclient.grpc.model_config_pb2 import ModelConfig
from tritonclient.utils import InferenceServerException, np_to_triton_dtype


def parse(*paths):
    configs = (text_format.Parse(Path(path).read_text(), ModelConfig()) for path in paths)
    return [json_format.MessageToDict(each, preserving_proto_field_name=True) for each in configs]


def ask(folder, model, protocol, port, threads):
    module, local = {"grpc": grpc, "http": http}[protocol], threading.local()

    def client():
        if not hasattr(local, "client"):
            local.client = module.InferenceServerClient(f"127.0.0.1:{port}")
        return local.client

    def send(path, feed):
        inputs = [module.InferInput(n, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x) for n, x in feed]
        try:
            result = client().infer(model, inputs)
        except InferenceServerException as error:
            path.with_suffix(".error").write_text(str(error))
        else:
            np.savez(path.with_suffix(".out.npz"), **{name: result.as_numpy(name) for name in outputs})

    plain = {"as_json": True} if module is grpc else {}
    outputs = [each["name"] for each in client().get_model_metadata(model, **plain)["outputs"]]
    paths = sorted(Path(folder).glob("*.npz"))
    # On this thread: np.load parses headers with `ast`, which is not thread-safe in some releases of Python.
    feeds = [list(np.load(path).items()) for path in paths]
    with ThreadPoolExecutor(int(threads)) as pool:
        list(pool.map(send, paths, feeds))
    return client().get_inference_statistics(model, **plain)["model_stats"][0]


if __name__ == "__main__":
    print(json.dumps({"parse": parse, "ask": ask}[sys.argv[1]](*sys.argv[2:])))
