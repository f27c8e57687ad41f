"""Runs in OpenVINO's environment. For each line of token ids it prints the seconds to the first token."""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai

pipeline = openvino_genai.LLMPipeline(sys.argv[1], "CPU", INFERENCE_NUM_THREADS=int(sys.argv[2]))
for line in sys.stdin:
    ids = np.array([json.loads(line)], dtype=np.int64)
    inputs = openvino_genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
    start = time.perf_counter()
    pipeline.generate(inputs, max_new_tokens=1, do_sample=False, ignore_eos=True)
    print(time.perf_counter() - start, flush=True)
