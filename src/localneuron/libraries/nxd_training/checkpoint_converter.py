"""Shard a Hugging Face Llama or Mixtral checkpoint for NxD, or merge NxD's shards into one."""

import argparse
import itertools
import json
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.errors import InputError
from localneuron.files import atomic_update, atomic_write, is_url, make_folder, parse_object, read_text
from localneuron.libraries import extras
from localneuron.libraries.decoder.config import read_config
from localneuron.libraries.nxd import lora
from localneuron.libraries.nxd.checkpoints import files, folder
from localneuron.libraries.nxd.pipeline.partition import even_cuts
from localneuron.libraries.nxd.splits import Section, Split
from localneuron.libraries.nxd.utilities import exit_with
from localneuron.libraries.sharded.checkpoints import read_file
from localneuron.settings.declare import boolean
from localneuron.targets.chips import CHIPS, TARGETS

State = dict[str, Tensor]

_EXPERTS = ".expert_mlps."
_OF_MIXTRAL = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


@dataclass(frozen=True)
class Sharding:
    """How NxD's Llama shards each of Hugging Face's weights."""

    degree: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    vocabulary: int
    copies: int = 1  # How often the key-value heads are replicated.
    are_adjacent: bool = False

    def __post_init__(self) -> None:
        if self.heads % self.degree or self.degree % self.copies or self.kv_heads * self.copies % self.degree:
            legal = [str(n) for n in range(1, self.heads + 1) if self.heads % n == 0]
            raise InputError(
                f"{self.heads} heads and {self.copies} x {self.kv_heads} key-value heads do not divide "
                f"among {self.degree} ranks",
                cause="each rank needs whole heads, and each copy of the keys an equal number of ranks",
                fix=f"Use a degree among {', '.join(legal)}. Past {self.kv_heads}, turn qkv_linear "
                "on and "
                "copy the keys to match.",
            )

    def split_of(self, key: str) -> Split | None:
        """Return the split of the weight that has this Hugging Face key."""
        *_, layer, name = ["", *key.split(".")]
        queries = self.heads * self.head_size
        if _EXPERTS in key:  # These are [experts, inputs, outputs].
            return Split.even(1 if layer == "down_proj" else 2, self.degree, self.mlp_width, pad=True)
        if layer in ("k_proj", "v_proj"):
            return Split(
                0, self.degree, (Section(self.kv_heads * self.head_size, 0, self.copies, self.are_adjacent),)
            )
        columns = {"q_proj": queries, "gate_proj": self.mlp_width, "up_proj": self.mlp_width}
        columns |= dict.fromkeys(("embed_tokens", "wte", "lm_head"), self.vocabulary)
        rows = {"o_proj": queries, "down_proj": self.mlp_width} if name == "weight" else {}
        size = columns.get(layer) or rows.get(layer)
        return Split.even(int(layer in rows), self.degree, size, pad=True) if size else None

    def position(self, key: str, rank: int) -> int:
        """Return which shard `rank` holds. Query heads must be on the rank of their key-value heads."""
        if self.are_adjacent or not re.search(r"\.[qo]_proj\.", key):
            return rank
        copy, part = divmod(rank, self.degree // self.copies)
        if self.copies > 1 and self.kv_heads * self.copies > self.degree:
            raise InputError(
                f"{self.copies} copies of {self.kv_heads} key-value heads exceed {self.degree} ranks",
                cause="the converter gives each rank one copied head",
            )
        return part * self.copies + copy

    def cut(self, key: str, whole: Tensor, rank: int) -> Tensor:
        if (split := self.split_of(key)) is None:
            return whole
        if whole.dim() <= split.dim or whole.shape[split.dim] != split.whole_size:
            raise _mismatch(key, whole, split.whole_size)
        return split.cut(whole, self.position(key, rank))

    def join(self, key: str, shards: Sequence[Tensor]) -> Tensor:
        if (split := self.split_of(key)) is None:
            return shards[0]
        if shards[0].shape[split.dim] != split.shares[0]:
            raise _mismatch(key, shards[0], split.shares[0])
        return split.join(
            [shards[rank] for rank in sorted(range(self.degree), key=lambda r: self.position(key, r))]
        )

    def unfused(self, shard: Mapping[str, Tensor]) -> State:
        """Return one rank's tensors under Hugging Face's names."""
        state = {}
        keys = self.kv_heads * self.copies // self.degree * self.head_size
        for key, x in shard.items():
            if match := re.fullmatch(r"(.*)qkv_proj\.(weight|bias)_(qkv|q|k|v)", key):
                path, name, letters = match.groups()
                parts = x.tensor_split([-2 * keys, -keys]) if letters == "qkv" else [x]
                state.update(
                    {f"{path}{letter}_proj.{name}": y for letter, y in zip(letters, parts, strict=True)}
                )
            elif "gate_up_proj" in key:
                state[key.replace("gate_up", "gate")], state[key.replace("gate_up", "up")] = x.chunk(
                    2, _output_dim(key)
                )
            else:
                state[key] = x
        return state


def _output_dim(key: str) -> int:
    return 2 if _EXPERTS in key else 0


def _mismatch(key: str, found: Tensor, wanted: int) -> InputError:
    return InputError(
        "The checkpoint does not match the config",
        cause=f"{key} has shape {list(found.shape)}, where the options give a size of {wanted}",
        fix="Check --config and --kv_size_multiplier.",
    )


def fused(shard: Mapping[str, Tensor], has_qkv_linear: bool, fuses_qkv: bool) -> State:
    """Return one rank's tensors under NxD's names, with its fused projections."""
    state = dict(shard)
    for key in shard:
        if ".gate_proj." in key:
            parts = state.pop(key), state.pop(key.replace("gate_proj", "up_proj"))
            state[key.replace("gate_proj", "gate_up_proj")] = torch.cat(parts, _output_dim(key))
        elif has_qkv_linear and (match := re.fullmatch(r"(.*\.)q_proj\.(\w+)", key)):
            path, name = match.groups()
            pieces = {letter: state.pop(f"{path}{letter}_proj.{name}") for letter in "qkv"}
            pieces = {"qkv": torch.cat(list(pieces.values()))} if fuses_qkv else pieces
            state.update({f"{path}qkv_proj.{name}_{letters}": x for letters, x in pieces.items()})
    return state


_MEGATRON = differences.NotBuilt(
    "In NxD's checkpoint converter, files that the real NxD Training saved under Megatron's parameter names",
    "Here a Megatron-style model has Hugging Face's names, which `--model_style megatron` writes and reads. "
    "Convert such files to a full state with the real converter first.",
)
_OTHER_FAMILIES = differences.Refusal(
    "NxD's checkpoint converter shards only weights with Llama's names, so it cannot convert a model such as "
    "GPT-2, whose MLP has no gate.",
    "real library",
    fix="Load the whole model with parallel_layers.load(..., sharded=False), which shards any model.",
)
_URLS = differences.Refusal(
    "NxD's checkpoint converter takes no `s3://` folder: it would use the URL as a local path.",
    "real library",
    fix="Convert between local folders, and copy them with `aws s3 sync`.",
)
_WRONG_SERIALIZATION = differences.PossibleRefusal(
    "The checkpoint converter reads shards in either serialization. NxD's reads them as `--load_xser` says, "
    "and does not recognise the other.",
    "real library",
    fix="Pass --load_xser True if, and only if, the checkpoint was saved with xser.",
)


def read_whole(path: Path) -> State:
    """Read an unsharded checkpoint: a file, or a folder as `save_pretrained` writes it."""
    patterns = "*.safetensors", "pytorch_model*.bin", "checkpoint.pt"
    found = (
        next(filter(None, (sorted(path.glob(each)) for each in patterns)), []) if path.is_dir() else [path]
    )
    if not found or not found[0].exists():
        raise files.MissingCheckpointError(f"No weights at {path}", cause=f"it needs {' or '.join(patterns)}")
    state: State = {}
    for file in found:
        state.update(read_file(file) if file.suffix == ".safetensors" else files.read(file))
    return state


def _mixtral_to_nxd(state: State) -> State:
    """Stack each layer's experts. transformers has them apart in its files, and stacked in a state dict."""
    result = dict(state)
    for key in state:
        if match := re.fullmatch(r"(.*)\.(block_sparse_moe|mlp)\.gate\.weight", key):
            old, new = f"{match[1]}.{match[2]}.experts", f"{match[1]}.mlp"
            result[f"{new}.router.linear_router.weight"] = router = result.pop(key)
            try:
                if f"{old}.gate_up_proj" in result:
                    gate, up = result.pop(f"{old}.gate_up_proj").chunk(2, 1)
                    stacks = [gate, result.pop(f"{old}.down_proj"), up]
                else:
                    stacks = [
                        torch.stack([result.pop(f"{old}.{i}.{name}.weight") for i in range(len(router))])
                        for name in _OF_MIXTRAL.values()
                    ]
            except KeyError as error:
                raise InputError(
                    "The checkpoint does not match the config", cause=f"it lacks {error}"
                ) from None
            for name, stack in zip(_OF_MIXTRAL, stacks, strict=True):
                result[f"{new}{_EXPERTS}mlp_op.{name}.weight"] = stack.mT
    return result


def _mixtral_from_nxd(state: State) -> State:
    result = {}
    for key, x in state.items():
        if match := re.fullmatch(r"(.*)\.mlp\.expert_mlps\.mlp_op\.(\w+)\.weight", key):
            for i, matrix in enumerate(x):
                result[f"{match[1]}.block_sparse_moe.experts.{i}.{_OF_MIXTRAL[match[2]]}.weight"] = (
                    matrix.T.contiguous()
                )
        else:
            result[key.replace(".mlp.router.linear_router.", ".block_sparse_moe.gate.")] = x
    return result


def _own_experts(key: str, whole: Tensor, rank: int, degree: int) -> Tensor:
    if _EXPERTS not in key:
        return whole
    if len(whole) % degree:
        raise InputError(f"Invalid --ep_size: {degree}", cause=f"it does not divide the {len(whole)} experts")
    return whole.chunk(degree)[rank]


def _with_all_experts(source: Path, rank: int, stage: int, degree: int) -> State:
    """Read one tensor-parallel rank's shard from the files of `degree` expert-parallel ranks."""
    holders: Sequence[int | None] = range(degree) if degree > 1 else [None]
    first, *others = (files.read(source / files.name_of(0, rank, stage, each)) for each in holders)
    if any("language_model." in key for key in first):
        raise _MEGATRON.error("Megatron's parameter names are not built", cause=f"{source} has them")
    return first | {
        key: torch.cat([x, *(each[key] for each in others)]) for key, x in first.items() if _EXPERTS in key
    }


def _without_adapters(shard: dict[str, Any], source: Path) -> State:
    if not any("lora_" in key for key in shard):
        return shard
    if lora.CONFIG_KEY not in shard or not shard[lora.CONFIG_KEY]["save_lora_base"]:
        raise InputError(
            f"{source} holds a LoRA adapter that cannot be merged",
            cause="it lacks the base model's weights or the adapter's config",
            fix="Save with save_lora_base=True, or with merge_lora=True.",
        )
    return lora.merged(shard, lora.LoraConfig().with_adapter_of(shard[lora.CONFIG_KEY]).scaling)


class CheckpointConverterBase:
    """A subclass for another model renames its weights in the two hooks, and gives its layers' names."""

    layer_name_pattern = r"^(model\.layers\.\d+)"

    def pre_process_full_state_before_tp_conversion(
        self, state_dict: State, args: argparse.Namespace
    ) -> State:
        return _mixtral_to_nxd(state_dict)

    def post_process_full_state_after_tp_conversion(
        self, state_dict: State, args: argparse.Namespace
    ) -> State:
        return _mixtral_from_nxd(state_dict)

    def _get_config_value(self, config: Mapping[str, Any], key: str) -> Any:
        """For subclasses: read a field by its name, or by the path that their `attribute_map` gives."""
        path = key if key in config else getattr(self, "attribute_map", {}).get(key, key)
        return reduce(operator.getitem, path.split("."), config)

    def _layer_of(self, key: str) -> int | None:
        match = re.match(self.layer_name_pattern, key)
        return int(re.findall(r"\d+", match[0])[-1]) if match else None

    def _count_layers(self, state: State, args: argparse.Namespace) -> int:
        held = len(set(map(self._layer_of, state)) - {None})
        if held != (wanted := args.n_layers or read_config(args.config).layers):
            raise InputError(
                "The checkpoint does not match the config", cause=f"it has {held} layers, not {wanted}"
            )
        return held

    def _stage_of(self, key: str, last_layers: Sequence[int]) -> int:
        if (layer := self._layer_of(key)) is not None:
            return sum(layer > last for last in last_layers)
        return 0 if "embed_" in key or ".wte." in key else len(last_layers)

    def get_arg_parser(self) -> argparse.ArgumentParser:
        parser = argparse.ArgumentParser(description=__doc__)
        add = parser.add_argument
        add("--input_dir", help="Hugging Face's file or folder, or a sharded checkpoint.")
        add("--hf_model_name", help="A model to download, in place of --input_dir.")
        add("--output_dir", required=True)
        add("--config", required=True, help="Hugging Face's config.json.")
        add("--model_style", choices=("hf", "megatron"), default="hf")
        add(
            "--hw_backend",
            choices=[chip.targets[0] for chip in CHIPS if chip.training_degrees],
            default="trn1",
            help="They order copied heads differently.",
        )
        add("--model_key", default="model", help="Where a file that holds more keeps the model's state.")
        for name in ("tp_size", "pp_size", "ep_size", "n_layers"):
            add(f"--{name}", type=int)
        for name in ("virtual_pp_size", "kv_size_multiplier"):
            add(f"--{name}", type=int, default=1)
        for name in ("qkv_linear", "fuse_qkv", "save_xser", "load_xser"):
            add(f"--{name}", type=boolean, nargs="?", const=True, default=name == "fuse_qkv")
        direction = parser.add_mutually_exclusive_group(required=True)
        for name in ("from_full_state", "to_full_state"):
            direction.add_argument(f"--convert_{name}", action="store_true")
        return parser

    def run(self, args: argparse.Namespace) -> None:
        for path in filter(is_url, (args.input_dir or "", args.output_dir)):
            raise _URLS.error(f"Cannot convert at {path}", cause="it is a URL")
        for name in ("tp_size", "pp_size", "ep_size", "n_layers", "virtual_pp_size", "kv_size_multiplier"):
            if (value := getattr(args, name)) is not None and value < 1:
                raise InputError(f"Invalid --{name}: {value}", cause="it must be above 0")
        if not args.input_dir and not args.hf_model_name:
            raise InputError("Nothing to convert", cause="give --input_dir or --hf_model_name")
        (self.convert_from_full_state if args.convert_from_full_state else self.convert_to_full_state)(args)

    def _sharding(self, args: argparse.Namespace, degree: int) -> Sharding:
        config = read_config(args.config)
        if not config.family.is_gated:
            raise _OTHER_FAMILIES.error(
                f"Cannot convert a {config.kind}", cause="its layers are unlike Llama's"
            )
        sizes = config.heads, config.kv_heads, config.head_size, config.mlp_width, config.vocabulary
        return Sharding(
            degree, *sizes, args.kv_size_multiplier, TARGETS[args.hw_backend].replicates_kv_heads_adjacently
        )

    def convert_from_full_state(self, args: argparse.Namespace) -> None:
        config = read_config(args.config)
        sharding = self._sharding(args, args.tp_size or 1)
        ranks, experts = args.pp_size or 1, args.ep_size or 1
        source = args.input_dir or extras.hub().snapshot_download(
            args.hf_model_name, allow_patterns="*.safetensors"
        )
        whole: Any = read_whole(Path(source).expanduser())
        whole = {key: x for key, x in whole.get(args.model_key, whole).items() if "rotary_emb" not in key}
        whole = self.pre_process_full_state_before_tp_conversion(whole, args)
        layers = self._count_layers(whole, args)
        # For a Megatron-style model, --qkv_linear only says that it has grouped queries.
        has_qkv_linear = args.qkv_linear and args.model_style == "hf"
        cuts = list(map(int, even_cuts(list(map(str, range(layers))), ranks * args.virtual_pp_size)))
        tied = ("model.embed_tokens.weight", "lm_head.weight") if config.is_tied else ()
        whole.update(dict.fromkeys(tied, whole[tied[0]]) if tied else {})
        with folder.replacing(Path(args.output_dir).expanduser(), "model") as new:
            for stage in range(ranks):
                keys = [
                    k
                    for k in whole
                    if self._stage_of(k, cuts) % ranks == stage or (k in tied and stage in (0, ranks - 1))
                ]
                for rank, holder in itertools.product(range(sharding.degree), range(experts)):
                    shard = {
                        k: sharding.cut(k, _own_experts(k, whole[k], holder, experts), rank) for k in keys
                    }
                    name = files.name_of(0, rank, stage, holder if experts > 1 else None)
                    files.write(
                        fused(shard, has_qkv_linear, args.fuse_qkv), new / "model" / name, args.save_xser
                    )

    def convert_to_full_state(self, args: argparse.Namespace) -> None:
        """Write NxD's `checkpoint.pt`, and beside it the files that `from_pretrained` reads."""
        source = Path(args.input_dir or "").expanduser()
        source = source / "model" if (source / "model").is_dir() else source
        folder.check(source.parent)
        _, experts, degree, ranks = files.degrees_in(source)
        if (args.tp_size or degree, args.pp_size or ranks, args.ep_size or experts) != (
            degree,
            ranks,
            experts,
        ):
            raise InputError(
                f"The checkpoint {source} does not match the options",
                cause=f"it has --tp_size {degree}, --pp_size {ranks} and --ep_size {experts}",
            )
        if (is_xser := any(source.glob("*.tensors"))) != bool(args.load_xser):
            cause = f"{source} was saved {'with' if is_xser else 'without'} xser"
            _WRONG_SERIALIZATION.warn("NxD's converter would not read this checkpoint", cause=cause)
        sharding, whole = self._sharding(args, degree), {}
        for stage in range(ranks):
            saved = (_with_all_experts(source, rank, stage, experts) for rank in range(degree))
            shards = [sharding.unfused(_without_adapters(each, source)) for each in saved]
            whole.update({key: sharding.join(key, [each[key] for each in shards]) for key in shards[0]})
        layers = self._count_layers(whole, args)
        whole = self.post_process_full_state_after_tp_conversion(whole, args)
        output, config = make_folder(Path(args.output_dir).expanduser()), Path(args.config).expanduser()
        if others := sorted(output.glob("*.safetensors")):
            cause = f"from_pretrained would read its {others[0].name}, and not the converted weights"
            raise InputError(f"{output} holds another model", cause=cause, fix="Choose another --output_dir.")
        table = parse_object(
            read_text(config / "config.json" if config.is_dir() else config, "config"), "Invalid config"
        )
        with atomic_update(output) as new, atomic_write(new / "config.json") as file:
            files.write(whole, new / "checkpoint.pt")
            files.link(new / "checkpoint.pt", new / "pytorch_model.bin")
            file.write(json.dumps(table | {"num_hidden_layers": layers}, indent=2).encode())


def main(arguments: Sequence[str] | None = None) -> None:
    converter = CheckpointConverterBase()
    exit_with(lambda: converter.run(converter.get_arg_parser().parse_args(arguments)))
