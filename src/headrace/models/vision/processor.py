"""From an image to what an encoder takes, by the checkpoint's own image processor."""

import hashlib
import logging
import math
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from headrace.config.checking import refuse_unknown
from headrace.config.engine import EngineConfig
from headrace.errors import StartupError
from headrace.models.files import read_json, read_model_config
from headrace.models.vision.families import FAMILIES, IDEFICS3, Family, family_name
from headrace.protocol.array import Array
from headrace.threads import IMPORTING_TRANSFORMERS

if TYPE_CHECKING:
    from PIL.Image import Image

logger = logging.getLogger(__name__)

TOKEN = "\0"  # the image token, in a layout
# Pixels travel as bytes, a quarter of their size as floats, and are normalized on the device.
AS_BYTES = {"do_rescale": False, "do_normalize": False, "return_tensors": "np"}
# transformers 5.17 hides these pillow processors unless torchvision is there, which they never use.
HIDDEN = {"idefics3": "Idefics3ImageProcessorPil", "smolvlm": "SmolVLMImageProcessorPil"}


class NoImages(Exception):
    """This engine takes no images. The message says why, to whoever sends one."""


class Processed(NamedTuple):
    key: bytes
    inputs: dict[str, Array]
    layout: str
    """The text that the image becomes, with `TOKEN` for each token that the encoder fills."""

    @property
    def tokens(self) -> int:
        return self.layout.count(TOKEN)


class Processor:
    def __init__(self, family: Family, config: Any, inner: Any) -> None:
        self.family, self.config, self._inner = family, config, inner
        self.token_id: int = config.image_token_id

    def __call__(self, image: "Image") -> Processed:
        """`image` is RGB. Raises ValueError if the model cannot take it."""
        pixels = self._inner([image], **self.family.options(self.config) | AS_BYTES)
        layout = self.family.spell(pixels, self.config, TOKEN)
        inputs = {name: Array.of(pixels[name]) for name in self.family.inputs}
        inputs["pixel_values"] = Array.of(pixels["pixel_values"].astype("uint8", copy=False))
        digest = hashlib.sha256(layout.encode())
        for array in inputs.values():
            digest.update(repr(array.shape).encode())
            digest.update(array.data)
        return Processed(digest.digest(), inputs, layout)

    def largest(self, most_tokens: int) -> Processed:
        """A blank square at the processor's limit, or at the context's if that is far lower."""
        from PIL import Image

        side = self._inner.size.get("longest_edge") or 64  # without one, all become one size
        if self.family.mrope:  # Qwen's processor holds an area under that name
            vision = self.config.vision_config
            unit = vision.patch_size * vision.spatial_merge_size
            side = min(math.isqrt(side), unit * (math.isqrt(most_tokens) + 1))
        return self(Image.new("RGB", (side, side)))

    def normalization(self) -> tuple[float, Any, Any]:
        """A pixel's value is (byte * scale - mean) / deviation. The last two may be by channel."""
        inner = self._inner
        scale = inner.rescale_factor if inner.do_rescale else 1.0
        return (scale, inner.image_mean, inner.image_std) if inner.do_normalize else (scale, 0, 1)


def open_processor(settings: EngineConfig, folder: Path) -> Processor:
    """Raises `NoImages`. transformers is imported only for a model that takes them."""
    try:
        return _open(settings, folder)
    except NoImages as error:
        if settings.mm_processor_kwargs:
            raise StartupError(f"mm_processor_kwargs cannot be used. {error}") from None
        raise


def _open(settings: EngineConfig, folder: Path) -> Processor:
    stored = read_model_config(folder, {})
    entries = stored | settings.hf_overrides
    for name, given in settings.hf_overrides.items():
        if (
            name.endswith("_config")
            and isinstance(given, dict)
            and isinstance(stored.get(name), dict)
        ):
            entries[name] = stored[name] | given
    if (family := FAMILIES.get(name := family_name(entries))) is None:
        if "vision_config" not in entries:
            raise NoImages("This model reads text only.")
        raise NoImages(f"Images are not verified for models of type {name}, so it reads text only.")
    if settings.limit_mm_per_prompt.get("image") == 0:
        raise NoImages("limit_mm_per_prompt allows no images.")
    if settings.skip_tokenizer_init:
        raise NoImages("Images need a tokenizer, and skip_tokenizer_init is set.")
    if not (folder / "preprocessor_config.json").exists() and "image_processor" not in read_json(
        folder / "processor_config.json"
    ):
        raise NoImages("This checkpoint has no preprocessor_config.json, which images need.")
    if find_spec("PIL") is None:
        raise NoImages("Images need pillow. In Headrace's folder, run: pip install '.[vision]'")
    try:
        with IMPORTING_TRANSFORMERS:
            return _load(family, entries, folder, settings.mm_processor_kwargs)
    except StartupError:
        raise
    except Exception as error:  # transformers raises whatever a bad entry leads to
        logger.debug("The image processor failed", exc_info=True)
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise NoImages(f"This checkpoint's image processor cannot be used: {cause}.") from None


def _load(
    family: Family, entries: dict[str, Any], folder: Path, options: dict[str, Any]
) -> Processor:
    from PIL import Image
    from transformers import CONFIG_MAPPING

    config = CONFIG_MAPPING[entries["model_type"]].from_dict(entries)
    inner = _image_processor(folder, config.model_type)
    known = inner.valid_kwargs.__annotations__.keys() - {"return_tensors", *family.options(config)}
    refuse_unknown(options, sorted(known), "entry for mm_processor_kwargs")
    if options:
        inner = type(inner).from_pretrained(folder, **options)
    if getattr(inner, "do_pan_and_scan", False):
        raise ValueError("do_pan_and_scan is not supported")
    if family is IDEFICS3 and not inner.do_normalize:
        raise ValueError("without do_normalize, its encoder would drop a black tile as padding")
    processor = Processor(family, config, inner)
    processor(Image.new("RGB", (96, 64)))  # so that one that does not fit the encoder shows now
    return processor


def _image_processor(folder: Path, model_type: str) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    if model_type in HIDDEN:
        module = import_module(
            f"transformers.models.{model_type}.image_processing_pil_{model_type}"
        )
        return getattr(module, HIDDEN[model_type]).from_pretrained(folder)
    return AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
