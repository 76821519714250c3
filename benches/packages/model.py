"""all-MiniLM-L6-v2 as a worker: sentences in, and 384 float32 out for each. model.py FOLDER"""

import os
import sys
from pathlib import Path

import hotpool
import numpy as np
import onnxruntime
import tokenizers

VERSION = 1
BATCH = 32


class Model:
    def __init__(self, folder: Path, threads: int) -> None:
        # The cores are for the model.
        tokenizers.set_max_threads(1)
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.padding = tokenizers.Padding()
        self.tokenizer = tokenizer.compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(folder / "onnx/model.onnx", options)

    def embed(self, sentences: list[str]) -> list[bytes]:
        encoded = self.tokenizer.encode_batch(sentences)
        ids = np.array([each.ids for each in encoded])
        mask = np.array([each.attention_mask for each in encoded])
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums = (self.session.run(None, inputs)[0] * mask[:, :, None]).sum(axis=1)
        vectors = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return [vector.astype(np.float32).tobytes() for vector in vectors]


if __name__ == "__main__":
    worker, model = hotpool.Worker(), Model(Path(sys.argv[1]), threads=1)

    @worker.function(batch=BATCH, wait=0.02)
    def embed(sentences: list[str]) -> list[bytes]:
        # The benchmark reads this file to learn which process and code ran each batch.
        with open("batches", "a") as record:
            print(VERSION, os.getpid(), len(sentences), file=record)
        return model.embed(sentences)

    worker.run()
