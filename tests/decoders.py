"""A small language model with a key-value cache, and text that it can predict."""

import kit
import numpy as np
from kit import normal, weight
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS, WIDTH, POSITIONS = 2048, 128, 256


def decoder(words=WORDS):
    """Its tied table makes each word most like itself, and one attention block disturbs that."""
    cache = "float[B,2,{},64]"
    return kit.model(
        f"""(int64[B,T] input_ids, int64[B,S] attention_mask, int64[B,T] position_ids,
             {cache.format("P")} "past_key_values.0.key", {cache.format("P")} "past_key_values.0.value")
            => (float[B,T,{words}] logits, {cache.format("S")} "present.0.key", {cache.format("S")} "present.0.value") {{
            [lookup] e = Gather(table, input_ids)  p = Gather(places, position_ids)  x = Add(e, p)
            [q] qm = MatMul(x, wq)  qr = Reshape(qm, apart)  qt = Transpose<perm=[0,2,1,3]>(qr)
            [k] km = MatMul(x, wk)  kr = Reshape(km, apart)  kt = Transpose<perm=[0,2,1,3]>(kr)
            [v] vm = MatMul(x, wv)  vr = Reshape(vm, apart)  vt = Transpose<perm=[0,2,1,3]>(vr)
            "present.0.key" = Concat<axis=2>("past_key_values.0.key", kt)
            "present.0.value" = Concat<axis=2>("past_key_values.0.value", vt)
            keys = Transpose<perm=[0,1,3,2]>("present.0.key")  s = MatMul(qt, keys)  scaled = Mul(s, root)
            counts = CumSum(attention_mask, one)  columns = Unsqueeze(counts, one_two)  rows = Unsqueeze(position_ids, one_three)
            next = Add(rows, one)  seen = LessOrEqual(columns, next)  masked = Where(seen, scaled, least)  a = Softmax(masked)
            c = MatMul(a, "present.0.value")  ct = Transpose<perm=[0,2,1,3]>(c)  j = Reshape(ct, joined)
            [out] o = MatMul(j, wo)  h = Add(x, o)  [up] u = MatMul(h, wu)  r = Relu(u)  [down] d = MatMul(r, wd)
            z = Add(h, d)  n = LayerNormalization(z, gain)  t = Transpose(table)  [head] logits = MatMul(n, t) }}""",
        **{name: weight(WIDTH, WIDTH) for name in ("wq", "wk", "wv", "wo")},
        **{"wu": weight(WIDTH, 1024), "wd": weight(1024, WIDTH, gain=2), "gain": np.full(WIDTH, 0.25, np.float32)},
        **{"table": normal(words, WIDTH), "places": normal(POSITIONS, WIDTH), "root": 0.125, "least": -1e4},
        **{"apart": np.int64([0, 0, 2, 64]), "joined": np.int64([0, 0, WIDTH]), "one": np.int64(1)},
        **{"one_two": np.int64([1, 2]), "one_three": np.int64([1, 3])},
    )


def save_tokenizer(path):
    tokenizer = Tokenizer(models.WordLevel({f"w{each}": each for each in range(WORDS)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(path))
    return path


def texts(count=48):
    return [
        " ".join(f"w{each}" for each in kit.random.integers(0, WORDS, kit.random.integers(8, 24))) for _ in range(count)
    ]
