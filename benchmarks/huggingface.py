"""A training step of a patched Llama, beside the unpatched model with sdpa: `python -m benchmarks.huggingface`.

The models have the sizes of Llama-3.2-1B and share random bfloat16 weights. Their steps take turns, and each time is a
median. Activation memory is the peak of a step, less the weights, the gradients and the optimizer's state.
`--only backend` patches nothing, and compares `torch.compile(backend="tiledsl")` with Inductor.
"""

import argparse
import contextlib
import copy
import multiprocessing
import statistics
import sys
import time
import traceback

from tiledsl import ops

try:
    import torch

    from tiledsl.fusion.backend.driver import compile_graph
except ImportError:
    sys.exit("This benchmark needs torch and transformers.")

FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
FULL = dict(zip(FIELDS.split(), (128256, 2048, 8192, 16, 32, 8, 64), strict=True))
TINY = dict(zip(FIELDS.split(), (96, 32, 64, 2, 4, 2, 16), strict=True))
BATCH, LENGTH = 4, 2048
COMPARED = "embed_tokens", "layers.0.self_attn.q_proj", "layers.1.mlp.gate_proj", "layers.1.input_layernorm"
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 2e-3, 0.1
"""Relative. Both sides round to bfloat16 in every layer."""
STARTED = time.perf_counter()


def say(text):
    print(f"[{time.perf_counter() - STARTED:5.1f} s] {text}", flush=True)


def warm(part):
    """Leaves the kernels of one part of the model in the disk cache, so that the parts compile side by side."""
    vocab, hidden, inner, _, heads, kv_heads, size = FULL.values()

    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)

    x, (q, k, v) = zeros(BATCH, LENGTH, hidden), (zeros(BATCH, LENGTH, n, size) for n in (heads, kv_heads, kv_heads))
    if part == "attention":
        by_head = (each.transpose(1, 2) for each in (q, k, v))
        results = [ops.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(1, 2)]
    elif part == "mlp":
        results = [ops.gated_mlp(x, zeros(inner, hidden).T, zeros(inner, hidden).T)]
    elif part == "loss":
        target = torch.zeros(BATCH * LENGTH, dtype=torch.long, device="cuda")
        results = [ops.linear_cross_entropy(x.flatten(0, 1), zeros(vocab, hidden), target)]
    else:
        table = zeros(1, LENGTH, size).detach()[..., : size // 2].expand(BATCH, -1, -1)
        results = [ops.rms_norm(x, hidden, zeros(hidden), 1e-5), ops.rope(q, table, table), ops.rope(k, table, table)]
    torch.autograd.backward(results, [torch.ones_like(each) for each in results])


def build(sizes, device):
    import transformers

    config = transformers.LlamaConfig(**sizes, rms_norm_eps=1e-5, tie_word_embeddings=True, use_cache=False)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
    say(f"torch {torch.__version__}, transformers {transformers.__version__}, {model.num_parameters():,} parameters")
    return model.train()


def twin(model):
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def compile_model(model, is_patched, whole, backend):
    options = {"fullgraph": True, "dynamic": False, "backend": backend}
    if whole:
        model.compile(**options)
        return
    for module in (*model.model.layers, model.model.norm):
        module.compile(**options)
    if not is_patched:  # The patched loss is a single operation.
        model.loss_function = torch.compile(model.loss_function, **options)


class Bench:
    def __init__(self, model, tokens, rounds):
        self.model, self.tokens, self.rounds = model, tokens, rounds
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def backward(self, model):
        loss = model(input_ids=self.tokens, labels=self.tokens).loss
        loss.backward()
        return loss.detach()

    def now(self):
        if self.tokens.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    def results(self, model):
        self.optimizer.zero_grad()
        loss = self.backward(model).item()
        return loss, [self.model.model.get_submodule(name).weight.grad for name in COMPARED]

    def seconds(self, model, updates):
        self.optimizer.zero_grad()
        start = self.now()
        self.backward(model)
        if updates:
            self.optimizer.step()
        return self.now() - start

    def activation_bytes(self, model):
        """The gradients are there throughout, as when they are accumulated, so that all of them can be subtracted."""
        self.backward(model)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.backward(model)
        return torch.cuda.max_memory_allocated() - before

    def agree(self, mode, theirs, ours):
        their_loss, expected = self.results(theirs)
        loss, gradients = self.results(ours)
        errors = [float((a.float() - b).norm() / b.float().norm()) for a, b in zip(gradients, expected, strict=True)]
        agree = abs(loss / their_loss - 1) < LOSS_TOLERANCE and all(each < GRADIENT_TOLERANCE for each in errors)
        listed = ", ".join(f"{each:.4f}" for each in errors)
        say(f"{mode}: loss {loss:.4f} against {their_loss:.4f}, gradients off by {listed}{'' if agree else ': WRONG'}")
        return agree

    def compare(self, mode, *models):
        agree = self.agree(mode, *models)
        for updates, what in enumerate(("forward and backward", "with AdamW")):
            _, *rounds = ([self.seconds(model, updates) for model in models] for _ in range(1 + self.rounds))
            theirs, ours = (1e3 * statistics.median(each) for each in zip(*rounds, strict=True))
            say(f"{mode}, {what}: {ours:.1f} ms against {theirs:.1f} ms, {theirs / ours:.3f} times as fast")
        if self.tokens.is_cuda:
            theirs, ours = (self.activation_bytes(model) / 2**30 for model in models)
            say(f"{mode}, activation memory: {ours:.2f} GiB against {theirs:.2f} GiB, {ours / theirs:.3f} of it")
        return agree


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("eager", "compiled", "backend"), help="the last is run only if named")
    parser.add_argument("--whole", action="store_true", help="compile each model as one graph, not layer by layer")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--rehearse", action="store_true", help="a tiny model on the CPU, whose times mean nothing")
    options = parser.parse_args()
    if options.rehearse:
        model, shape, workers = build(TINY, "cpu"), (2, 16), []
    elif torch.cuda.is_available():
        spawn = multiprocessing.get_context("spawn").Process
        parts = () if options.only == "backend" else ("attention", "mlp", "loss", "rows")
        workers = [spawn(target=warm, args=(part,), daemon=True) for part in parts]
        for worker in workers:
            worker.start()
        say(torch.cuda.get_device_name())
        model, shape = build(FULL, "cuda"), (BATCH, LENGTH)
    else:
        sys.exit("This benchmark needs a GPU, or --rehearse.")
    tokens = torch.randint(model.config.vocab_size, shape, device=model.device)
    bench, pairs, passed = Bench(model, tokens, 1 if options.rehearse else options.rounds), {}, True
    for mode in [options.only] if options.only else ["eager", "compiled"]:
        pairs[mode] = theirs, ours = twin(model), twin(model)
        assert mode == "backend" or not ops.patch(ours).left_alone
        if mode != "eager":
            inductor = "aot_eager" if options.rehearse else "inductor"
            compile_model(theirs, False, options.whole, inductor)
            compile_model(ours, mode == "compiled", options.whole, compile_graph if mode == "backend" else inductor)
    # Meanwhile, the baselines compile. An error comes again below, where it is shown.
    for theirs, _ in pairs.values():
        with contextlib.suppress(Exception):
            bench.results(theirs)
    say("the unpatched models are ready")
    for worker in workers:
        worker.join()
    say("the kernels are ready")
    for mode, models in pairs.items():
        try:
            passed &= bench.compare(mode, *models)
        except Exception:
            traceback.print_exc()
            passed = False
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
