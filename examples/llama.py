"""Generate text with a pretrained model of the Llama family, with all of its arithmetic in `tiledsl.ops`.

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
PAGE = 64


class Llama:
    """One sequence of up to `length` tokens. Each call continues it, and gives a row of logits for each token."""

    def __init__(self, source, length, device, dtype):
        """`source` is the `transformers` model, whose parameters are copied."""
        config, inner = source.config, source.model
        if config.model_type != "llama" or config.hidden_act != "silu" or config.attention_bias or config.mlp_bias:
            raise ValueError("the model must be of the type `llama`, with SiLU and without biases")
        if inner.rotary_emb.rope_type in ("dynamic", "longrope"):
            raise ValueError("the model's rotary frequencies must not depend on the length of the text")

        def take(*modules):
            return torch.cat([module.weight.detach() for module in modules]).to(device, dtype)

        self.table, self.norm, self.head = take(inner.embed_tokens), take(inner.norm), take(source.lm_head)
        self.layers = [
            {
                "norm_1": take(layer.input_layernorm),
                "qkv": take(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
                "out": take(layer.self_attn.o_proj),
                "norm_2": take(layer.post_attention_layernorm),
                "gate": take(layer.mlp.gate_proj).T,
                "up": take(layer.mlp.up_proj).T,
                "down": take(layer.mlp.down_proj),
            }
            for layer in inner.layers
        ]
        self.eps = config.rms_norm_eps
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        pages, head_dim = -(-length // PAGE), inner.layers[0].self_attn.head_dim
        angles = torch.outer(torch.arange(length), inner.rotary_emb.inv_freq.float().cpu())
        self.cos_sin = (torch.cat([angles.cos(), angles.sin()], 1) * inner.rotary_emb.attention_scaling).to(device)
        shape = len(self.layers), pages * PAGE, 2 * self.kv_heads, head_dim
        self.cache = torch.zeros(shape, device=device, dtype=dtype)
        self.pages = torch.arange(pages, device=device)[None]

    def __call__(self, tokens, positions, lengths):
        """Either the whole prompt, or one more token. `lengths` holds the last position plus one."""
        x, (cos, sin) = ops.embedding(tokens, self.table), ops.embedding(positions, self.cos_sin).chunk(2, 1)
        count, width = x.shape
        for layer, cache in zip(self.layers, self.cache, strict=True):
            qkv = ops.linear(ops.rms_norm(x, width, layer["norm_1"], self.eps), layer["qkv"])
            qk, v = qkv.view(count, -1, cache.shape[-1]).split([self.heads + self.kv_heads, self.kv_heads], 1)
            q, k = ops.rope(qk, cos, sin).split([self.heads, self.kv_heads], 1)
            cache.index_copy_(0, positions, torch.cat([k, v], 1))
            if count == 1:
                mixed = ops.paged_attention(q, *cache.unflatten(0, (-1, PAGE)).chunk(2, 2), self.pages, lengths)
            else:
                by_head = (part.transpose(0, 1) for part in (q, k, v))
                mixed = ops.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(0, 1)
            # A bias may be as large as the result, which adds the residual in the GEMM's epilogue.
            x = ops.linear(mixed.flatten(1), layer["out"], x)
            hidden = ops.gated_mlp(ops.rms_norm(x, width, layer["norm_2"], self.eps), layer["gate"], layer["up"])
            x = ops.linear(hidden, layer["down"], x)
        return ops.linear(ops.rms_norm(x, width, self.norm, self.eps), self.head)


def generate(model, prompt, count):
    """Each of `count` greedy tokens, with the logits that chose it and any before them. These last until the next."""
    device = model.table.device
    numbers = torch.arange(len(prompt) + count + 1, device=device)
    logits = model(torch.tensor(prompt, device=device), numbers[: len(prompt)], numbers[len(prompt), None])
    token, place = ops.argmax(logits[-1:], -1), numbers[len(prompt) :][:2].clone()
    yield token.item(), logits

    def step():
        logits = model(token, place[:1], place[1:])
        return ops.argmax(logits, -1), logits

    # Launching a token's kernels from Python takes far longer than running them.
    step = graphed(step) if device.type == "cuda" and count > 1 else step
    for position in range(len(prompt), len(prompt) + count - 1):
        place.copy_(numbers[position : position + 2])
        chosen, logits = step()
        token.copy_(chosen)
        yield token.item(), logits


def graphed(step):
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()

    def replay():
        graph.replay()
        return results

    return replay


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
            rows.append(logits.clone())
        if tokeniser:
            # A character may take several tokens, and is a replacement mark until it is whole.
            text = tokeniser.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")
            print(text[shown:], end="", flush=True)
            shown = len(text)
            if token == tokeniser.eos_token_id:
                break
    if len(times) > 2:
        rate = (len(times) - 2) / (times[-1] - times[1])
        print(f"\n{rate:.4g} tokens a second on {given.device} in {dtype}, after the first two, which compile", end="")
    print()
    if given.check:
        error, allowed = logit_errors(source, prompt + tokens[:-1], torch.cat(rows))
        print(f"The logits are within {error:.1e} of those of transformers in float32, and may be {allowed:.1e} away")
        if not error <= allowed:
            sys.exit("They do not match")


if __name__ == "__main__":
    main()
