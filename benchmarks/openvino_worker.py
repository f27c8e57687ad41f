"""Runs in OpenVINO's environment. Each line in is a call, and each line out what it took."""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai

pipeline = openvino_genai.LLMPipeline(sys.argv[1], "CPU", INFERENCE_NUM_THREADS=int(sys.argv[2]))
for line in sys.stdin:
    prompt, most_tokens, ignore_eos = json.loads(line)
    ids = np.array([prompt], dtype=np.int64)
    inputs = openvino_genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
    start = time.perf_counter()
    reply = pipeline.generate(inputs, max_new_tokens=most_tokens, do_sample=False, ignore_eos=ignore_eos)
    seconds, first_token = time.perf_counter() - start, reply.perf_metrics.get_ttft().mean / 1e3
    print(json.dumps([len(reply.tokens[0]), seconds, first_token]), flush=True)
