"""Generate text with a pretrained Llama-family model: the prompt by `tiledsl.ops`, and each token in one launch.

    python -m examples.llama "What is the capital of France?"
    python -m examples.llama --model FOLDER --check "Once upon a time"
    python -m examples.llama --random-weights --check

It needs torch, which only holds and moves the arrays, and `transformers`, which reads the weights and the tokeniser.
"""

import argparse
import sys
import time

import torch
import transformers

from examples import decode
from tiledsl import ops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
"""Those of `MODEL`, to time it without its weights."""
AHEAD = 8
WARM_UP = 3
"""The tokens that compile the prompt's kernels, compile the step, and verify it for every position."""


class Llama:
    """One sequence of up to `length` tokens."""

    def __init__(self, source, length, device, dtype):
        """`source` is the `transformers` model, whose parameters are copied."""
        config, inner = source.config, source.model
        if config.model_type != "llama" or config.hidden_act != "silu" or config.attention_bias or config.mlp_bias:
            raise ValueError("the model must be of the type `llama`, with SiLU and without biases")
        if inner.rotary_emb.rope_type in ("dynamic", "longrope"):
            raise ValueError("the model's rotary frequencies must not depend on the length of the text")

        def take(owners, *names):
            """For each owner, those of its weights, one below the other."""
            weights = (
                [each.get_submodule(name).weight.detach().to(device, dtype) for name in names] for each in owners
            )
            return torch.stack(list(map(torch.cat, weights)))

        rotary, layers = inner.rotary_emb, inner.layers
        angles = torch.outer(torch.arange(length), rotary.inv_freq.float().cpu())
        cos, sin = angles.cos() * rotary.attention_scaling, angles.sin() * rotary.attention_scaling
        self.weights = decode.Weights(
            table=take([inner], "embed_tokens")[0],
            cos_sin=torch.stack([torch.cat([cos, cos], 1), torch.cat([-sin, sin], 1)], 1).to(device),
            norm_1=take(layers, "input_layernorm"),
            qkv=take(layers, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            out=take(layers, "self_attn.o_proj"),
            norm_2=take(layers, "post_attention_layernorm"),
            gate=take(layers, "mlp.gate_proj"),
            up=take(layers, "mlp.up_proj"),
            down=take(layers, "mlp.down_proj"),
            norm=take([inner], "norm"),
            head=take([source], "lm_head"),
        )
        self.eps, self.heads, self.kv_heads = (
            config.rms_norm_eps,
            config.num_attention_heads,
            config.num_key_value_heads,
        )
        shape = len(layers), 1, 2, self.kv_heads, length, layers[0].self_attn.head_dim
        self.cache = torch.zeros(shape, device=device, dtype=dtype)
        self.tokens = torch.zeros(length + 1, device=device, dtype=torch.int64)
        self.decode_step = decode.step.with_options(launches="one")

    def prefill(self, prompt):
        """Start the sequence, and give a row of logits for each token."""
        w, count, half = self.weights, len(prompt), self.cache.shape[-1] // 2
        self.tokens[:count] = torch.tensor(prompt)
        x, (cos, sin) = ops.embedding(self.tokens[:count], w.table), w.cos_sin[:count, :, half:].unbind(1)
        for layer, cache in enumerate(self.cache[:, 0]):
            qkv = ops.linear(ops.rms_norm(x, x.shape[1], w.norm_1[layer], self.eps), w.qkv[layer])
            qk, v = qkv.view(count, -1, 2 * half).split([self.heads + self.kv_heads, self.kv_heads], 1)
            q, k = ops.rope(qk, cos, sin).transpose(0, 1).split([self.heads, self.kv_heads])
            cache[0, :, :count], cache[1, :, :count] = k, v.transpose(0, 1)
            mixed = ops.scaled_dot_product_attention(q, *cache[:, :, :count], is_causal=True, enable_gqa=True)
            # A bias may be as large as the result, which adds the residual in the GEMM's epilogue.
            x = ops.linear(mixed.transpose(0, 1).flatten(1), w.out[layer], x)
            hidden = ops.gated_mlp(
                ops.rms_norm(x, x.shape[1], w.norm_2[layer], self.eps), w.gate[layer].T, w.up[layer].T
            )
            x = ops.linear(hidden, w.down[layer], x)
        logits = ops.linear(ops.rms_norm(x, x.shape[1], w.norm[0], self.eps), w.head[0])
        self.tokens[count] = ops.argmax(logits[-1], -1)
        return logits

    def step(self, position):
        """Choose the token after that at `position`, and give its logits as one row."""
        bits, logits = 8 * self.cache.itemsize, torch.empty(len(self.weights.table), device=self.cache.device)
        self.decode_step(self.tokens, position, self.weights, self.cache, logits, self.eps, bits=bits)
        return logits[None]


def generate(model, prompt, count):
    """Each of `count` greedy tokens, with the logits that chose it and any before them."""
    position, stop = len(prompt), len(prompt) + count - 1
    logits = model.prefill(prompt)
    yield model.tokens[position].item(), logits
    while position < stop:
        # Reading a token waits for the GPU, so several are queued at a time.
        ahead = AHEAD if model.tokens.is_cuda and position - len(prompt) + 1 >= WARM_UP else 1
        rows = [model.step(each) for each in range(position, min(position + ahead, stop))]
        yield from zip(model.tokens[position + 1 :][: len(rows)].tolist(), rows, strict=True)
        position += len(rows)


def logit_errors(source, tokens, logits):
    """The worst row's distance from `transformers` in float32, as a share of its norm, and the most it should be."""
    ids = torch.tensor([tokens], device=logits.device)
    with torch.no_grad():
        exact = source.to(logits.device)(ids).logits[0]
        # Only the parameters are rounded, because the rotary frequencies must stay in float32.
        rounded = {name: value.to(logits.dtype) for name, value in source.named_parameters()}
        theirs = torch.func.functional_call(source, rounded, (ids,)).logits[0]
    ours, theirs = (((found - exact).norm(dim=1) / exact.norm(dim=1)).max().item() for found in (logits, theirs))
    return ours, max(2 * theirs, 1e-4)


def random_model(device="cpu", **sizes):
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).eval()


def load(name, text):
    source = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokeniser = transformers.AutoTokenizer.from_pretrained(name)
    if chat := bool(tokeniser.chat_template):
        message = {"role": "user", "content": text}
        text = tokeniser.apply_chat_template([message], tokenize=False, add_generation_prompt=True)
    return source, tokeniser, tokeniser.encode(text, add_special_tokens=not chat)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--check", action="store_true", help="compare every logit with that of transformers")
    parser.add_argument("--random-weights", action="store_true", help="time the default model's sizes, offline")
    given = parser.parse_args(arguments)
    if given.tokens < 1:
        parser.error("--tokens must be at least 1")
    try:
        if given.random_weights:
            source, tokeniser, prompt = random_model(given.device, **SIZES), None, list(range(40))
        else:
            source, tokeniser, prompt = load(given.model, given.prompt)
        dtype = torch.bfloat16 if given.device == "cuda" else torch.float32
        model = Llama(source, len(prompt) + given.tokens, given.device, dtype)
    except (OSError, ValueError) as fault:
        sys.exit(f"{given.model} cannot be used: {fault}")

    tokens, rows, times, shown = [], [], [], 0
    for token, logits in generate(model, prompt, given.tokens):
        times.append(time.perf_counter())
        tokens.append(token)
        if given.check:
            rows.append(logits.to(dtype))
        if tokeniser:
            # A character may take several tokens, and is a replacement mark until it is whole.
            text = tokeniser.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")
            print(text[shown:], end="", flush=True)
            shown = len(text)
            if token == tokeniser.eos_token_id:
                break
    if len(times) > WARM_UP:
        rate = (len(times) - WARM_UP) / (times[-1] - times[WARM_UP - 1])
        print(f"\n{rate:.4g} tokens a second on {given.device} in {dtype}, after {WARM_UP} that compile", end="")
    print()
    if given.check:
        error, allowed = logit_errors(source, prompt + tokens[:-1], torch.cat(rows))
        print(f"The logits are within {error:.1e} of those of transformers in float32, and may be {allowed:.1e} away")
        if not error <= allowed:
            sys.exit("They do not match")


if __name__ == "__main__":
    main()
