"""Writes what the header of a GGUF file says as the small files of an ordinary model folder.

The folder lasts as long as this process, and the processes that it starts read it. So a header
is parsed once, nothing can go stale, and neither the model's folder nor the home is written to.
"""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import field

from kvplane.common.errors import Problems, UserError
from kvplane.dataplane.models.blocks.cuts import of_first_expert
from kvplane.dataplane.models.config import read_config
from kvplane.dataplane.models.families.fields import Fields, without_nulls
from kvplane.dataplane.models.gguf.architectures import (
    ARCHITECTURES,
    architecture_of,
    config_fields,
)
from kvplane.dataplane.models.gguf.header import LONGEST_HEADER, Header, parse_header, read_header
from kvplane.dataplane.models.gguf.location import GgufFiles
from kvplane.dataplane.models.gguf.table import FORMATS, write_table
from kvplane.dataplane.models.gguf.temporary import temporary_folder
from kvplane.dataplane.models.gguf.tensors import Tensors
from kvplane.dataplane.models.gguf.vocabulary import Vocabulary, build_tokenizer
from kvplane.dataplane.text.tokenizer_files import FROM_GGUF

_CLASS = "PreTrainedTokenizerFast"


class _Sampling(msgspec.Struct):
    temperature: float | None = field(name="temp", default=None)
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = field(name="penalty_repeat", default=None)


class _Templates(msgspec.Struct):
    default: str = field(name="chat_template", default="")
    tool_use: str = field(name="chat_template.tool_use", default="")


class GgufFolder:
    def __init__(self, files: GgufFiles) -> None:
        self._headers = [_header_of(files, name) for name in files.names]
        self._header = self._headers[0]  # The other parts have tensors only.
        self._vocabulary = Vocabulary.of(self._header)
        self.path = temporary_folder(Path(files.names[0]).stem)

    def write_model(self) -> None:
        """Raise UserError unless the files hold a whole model that kvplane can run."""
        self._require_all_parts()
        tensors = Tensors(self._headers)
        problems = Problems()
        with problems.noted():
            fields = config_fields(self._header, tensors.names, tensors.rope_factors())
            fields |= self._token_fields(tensors.vocab_size) | {"dtype": tensors.dtype}
            self._write("config.json", fields)
            architecture = ARCHITECTURES[architecture_of(self._header)]
            table = tensors.table(read_config(self.path), architecture)
        with problems.noted():
            tensors.require_known_types()
        problems.raise_any()
        types = {of_first_expert(name): e.type for name, e in table.items() if e.type in FORMATS}
        quantisation = {"quant_method": "gguf", "types": types}
        self._write("config.json", fields | {"quantization_config": quantisation})
        sampling = self._header.section("general.sampling.", _Sampling)
        self._write("generation_config.json", without_nulls(msgspec.structs.asdict(sampling)))
        write_table(self.path, table)

    def write_tokenizer(self) -> None:
        vocabulary = self._vocabulary
        tokenizer = build_tokenizer(vocabulary, self._header.name)
        tokenizer.save(str(self.path / "tokenizer.json"), pretty=False)
        named = {f"{name}_token": vocabulary.tokens[i] for name, i in vocabulary.named_ids.items()}
        self._write("tokenizer_config.json", named | {FROM_GGUF: True, "tokenizer_class": _CLASS})
        templates = self._header.section("tokenizer.", _Templates)
        if templates.default:
            (self.path / "chat_template.jinja").write_bytes(templates.default.encode())
        if templates.tool_use:
            (folder := self.path / "additional_chat_templates").mkdir()
            (folder / "tool_use.jinja").write_bytes(templates.tool_use.encode())

    def _require_all_parts(self) -> None:
        """Parts are found by their names, and each says which it is."""
        for number, header in enumerate(self._headers):
            place = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
            if place != (number, len(self._headers)):
                raise UserError(
                    f"{header.name} is not named as the part that it is: its split.no is "
                    f"{place[0]} and its split.count {place[1]}. Keep a split model's files in "
                    "one folder, with names that end like -00001-of-00003.gguf."
                )

    def _token_fields(self, vocab_size: int) -> Fields:
        vocabulary = self._vocabulary
        if len(vocabulary.tokens) > vocab_size:
            raise UserError(
                f"{self._header.name} lists {len(vocabulary.tokens):,} tokens, but has embeddings "
                f"for {vocab_size:,}. Choose another file, or convert the model again."
            )
        return {
            "vocab_size": vocab_size,
            "eos_token_id": vocabulary.end_ids,
            "bos_token_id": vocabulary.named_ids.get("bos"),
            "pad_token_id": vocabulary.named_ids.get("pad"),
        }

    def _write(self, name: str, content: dict[str, Any]) -> None:
        (self.path / name).write_bytes(msgspec.json.encode(content))


def _header_of(files: GgufFiles, name: str) -> Header:
    if files.folder is None:
        with files.hub.start_of(files.repository, files.commit, name, LONGEST_HEADER) as start:
            return parse_header(*start, name=f"{files.repository}/{name}")
    if not (path := files.folder / name).is_file() and len(files.names) > 1:
        raise UserError(f"{path} is missing, and the model needs all its parts. Download it.")
    return read_header(path)
