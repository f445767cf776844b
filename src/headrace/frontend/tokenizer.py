"""The model's tokenizer, loaded without importing transformers or torch."""

import re
from array import array
from pathlib import Path
from threading import Lock
from typing import Any

import tokenizers

from headrace.errors import StartupError
from headrace.frontend.template import ChatTemplate
from headrace.models.files import read_json, read_text
from headrace.threads import IMPORTING_TRANSFORMERS

# What a tokenizer with no tokenizer.json is made of.
LEGACY_FILES = ["tokenizer.model", "vocab.json", "merges.txt", "vocab.txt", "added_tokens.json"]

# Byte-level vocabularies write a printable byte as itself, and the others from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
BYTE_OF_SYMBOL = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


class Tokenizer:
    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        self.folder = folder
        self._backend = _load_backend(folder)
        self._backend.no_truncation()
        self._backend.no_padding()
        if resize_cache := getattr(self._backend.model, "_resize_cache", None):
            resize_cache(0)  # it saves about a tenth of the time, and grows by 4 MB for each thread
        config = read_json(folder / "special_tokens_map.json") | read_json(
            folder / "tokenizer_config.json"
        )
        try:
            named = {
                name: value["content"] if isinstance(value, dict) else value
                for name, value in config.items()
                if name.endswith("_token") and isinstance(value, str | dict)
            }
            self._backend.add_tokens(_declared_tokens(config))
            self.eos_id: int | None = self._backend.token_to_id(named.get("eos_token", ""))
            self.named_tokens: dict[str, str] = named
            self.template = ChatTemplate(chat_template or _find_template(folder, config), named)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise StartupError(
                f"tokenizer_config.json in {folder} has a malformed entry ({error!r}). "
                "Mend or download it again."
            ) from None
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        self.added_ids: dict[str, int] = {token.content: index for index, token in added.items()}
        self._anchor = self.encode("a", add_special_tokens=False)
        self._anchor_length = length = len(self.decode(self._anchor))
        self.dummy_prefix = self.decode(self._anchor * 2)[length:-length]
        """The space that some tokenizers put before a text, and that decoding drops again."""
        # Flat, since a lasting object for each token would pin the heap of the request that met it.
        self._spans = array("Q", bytes(8 * self._backend.get_vocab_size()))
        self._pieces, self._adding = bytearray(1), Lock()  # no span is 0

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # The batch call releases the interpreter lock, so a long prompt holds up no other thread.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_bare(self, texts: list[str]) -> list[list[int]]:
        """With no special tokens, and on every core."""
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def frame(self, pair: bool) -> tuple[list[int], list[int | None], list[int]]:
        """A sample input's tokens, which text each is of (None if special), and their types."""
        sample = self._backend.encode("a", "a" if pair else None)
        return sample.ids, sample.sequence_ids, sample.type_ids

    def token_id(self, spelling: str) -> int | None:
        return self._backend.token_to_id(spelling)

    def decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def spelling(self, token: int) -> str | None:
        """A token as the vocabulary writes it, or None if the vocabulary has no such id."""
        return self._backend.id_to_token(token) if 0 <= token < 2**32 else None

    def serialize(self) -> tuple[bytes, int]:
        """Its tokenizer.json, with every added token, and how many tokens it has."""
        return self._backend.to_str().encode(), self._backend.get_vocab_size()

    def grammar_tokens(self) -> list[str]:
        """The added tokens that llguidance takes for special: a grammar names them, as in <s>."""
        added = self._backend.get_added_tokens_decoder().values()
        return [t.content for t in added if t.special or t.content[:1] + t.content[-1:] == "<>"]

    def decode_piece(self, token: int) -> str:
        """One token's text as it reads in mid-sentence: some decoders drop a leading space."""
        return self.token_bytes(token).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        """`decode_piece` in UTF-8, and exact even where the token is a part of a character."""
        if token >= len(self._spans):
            return self._find_bytes(token)
        if span := self._spans[token]:
            return bytes(self._pieces[span >> 32 : span & 0xFFFFFFFF])
        piece = self._find_bytes(token)
        with self._adding:
            start = len(self._pieces)
            self._pieces += piece
            self._spans[token] = start << 32 | len(self._pieces)
        return piece

    def _find_bytes(self, token: int) -> bytes:
        text = self.decode([*self._anchor, token])[self._anchor_length :]
        spelling = self._backend.id_to_token(token)
        broken = "\N{REPLACEMENT CHARACTER}"
        if broken not in text or broken in spelling:
            return text.encode()
        if fallback := re.fullmatch(r"<0x(\w\w)>", spelling):
            return bytes.fromhex(fallback[1])
        return spelling.translate(BYTE_OF_SYMBOL).encode("latin-1")


def _load_backend(folder: Path) -> Any:
    path = folder / "tokenizer.json"
    if not path.exists() and not any((folder / name).exists() for name in LEGACY_FILES):
        raise StartupError(
            f"{folder} has no tokenizer.json. Name another source with the tokenizer setting, "
            "or use skip_tokenizer_init."
        )
    try:
        if path.exists():
            return tokenizers.Tokenizer.from_str(read_text(path))
        with IMPORTING_TRANSFORMERS:
            from transformers import AutoTokenizer  # converts the older formats, and takes seconds

            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # tokenizers raises Exception itself, or panics
        raise StartupError(
            f"The tokenizer in {folder} cannot be read ({error}). Download it again."
        ) from None


def _declared_tokens(config: dict[str, Any]) -> list[Any]:
    """A fine-tune may list its new tokens in tokenizer_config.json alone."""
    entries = config.get("added_tokens_decoder") or {}
    options = "content", "single_word", "lstrip", "rstrip", "normalized", "special"
    return [
        tokenizers.AddedToken(**{key: entries[id_][key] for key in options if key in entries[id_]})
        for id_ in sorted(entries, key=int)
    ]


def _find_template(folder: Path, config: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    separate = read_json(folder / "chat_template.json")
    # A processor writes that file, and its template knows images where the tokenizer's may not.
    template = separate.get("chat_template") or config.get("chat_template")
    if isinstance(template, list):
        return next((each["template"] for each in template if each["name"] == "default"), None)
    return template
