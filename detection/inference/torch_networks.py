"""The detectors and SAMs of `transformers`, with arrays in and arrays out.

Only the process that `foundation.Process` starts imports this file. No remote code is run.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from detection_fields import masks

Arrays = dict[str, np.ndarray]
_MASKS_AT_ONCE = 16


class _Network:
    def __init__(self, auto_class: Any, name: str, revision: str | None) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        options = {"revision": revision, "trust_remote_code": False}
        self.device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        self.processor = transformers.AutoProcessor.from_pretrained(name, **options)
        model, report = auto_class.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, **options
        )
        if lacking := sorted(report["missing_keys"]):  # they would be random
            raise ValueError(f"its weights lack {lacking[0]}")
        self.model = model.to(self.device)

    def inputs(self, image: np.ndarray, **prompts: Any) -> Any:
        given = self.processor(images=Image.fromarray(image), **prompts, return_tensors="pt")
        return given.to(dtype=torch.float32).to(self.device)


class Owl(_Network):
    """OWL-ViT and OWLv2, which give a box and a logit for each prompt at every patch."""

    @torch.inference_mode()
    def __init__(self, name: str, revision: str | None, *prompts: str) -> None:
        super().__init__(transformers.AutoModelForZeroShotObjectDetection, name, revision)
        most = self.model.config.text_config.max_position_embeddings
        for prompt in prompts:
            if len(self.processor.tokenizer(prompt).input_ids) > most:
                raise ValueError(f"it reads at most {most} tokens, and '{prompt}' has more")
        text = self.processor(text=list(prompts), return_tensors="pt").to(self.device)
        self._queries = self.model.base_model.get_text_features(**text).pooler_output[None]

    @torch.inference_mode()
    def __call__(self, image: np.ndarray) -> Arrays:
        """boxes: [n, 4], x0 y0 x1 y1; logits: [n, prompts]; and what each of those comes from."""
        grid, _ = self.model.image_embedder(self.inputs(image).pixel_values)
        features = grid.flatten(1, 2)
        logits, embeddings = self.model.class_predictor(features, self._queries)
        raw = SimpleNamespace(logits=logits, pred_boxes=self.model.box_predictor(features, grid))
        (found,) = self.processor.post_process_grounded_object_detection(raw, -1, [image.shape[:2]])
        return _arrays(
            boxes=found["boxes"],
            logits=logits[0],
            box_features=torch.nn.functional.normalize(features[0]),
            class_features=embeddings[0],
        )


class Grounded(_Network):
    """Any other zero-shot detector. Each prompt takes a pass, so that no phrases get mixed."""

    def __init__(self, name: str, revision: str | None, *prompts: str) -> None:
        super().__init__(transformers.AutoModelForZeroShotObjectDetection, name, revision)
        self._prompts = prompts

    @torch.inference_mode()
    def __call__(self, image: np.ndarray) -> Arrays:
        boxes, scores, classes = [], [], []
        for number, prompt in enumerate(self._prompts):
            outputs = self.model(**self.inputs(image, text=[[prompt]]))
            (found,) = self.processor.post_process_grounded_object_detection(
                outputs, threshold=0, target_sizes=[image.shape[:2]]
            )
            boxes.append(found["boxes"])
            scores.append(found["scores"])
            classes.append(torch.full_like(found["scores"], number, dtype=torch.long))
        return _by_class(
            torch.cat(boxes), torch.cat(scores), torch.cat(classes), len(self._prompts)
        )


class Ordinary(_Network):
    """A detector of the classes that it was trained on. Its logits are by their ids."""

    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__(transformers.AutoModelForObjectDetection, name, revision)

    @torch.inference_mode()
    def __call__(self, image: np.ndarray) -> Arrays:
        (found,) = self.processor.post_process_object_detection(
            self.model(**self.inputs(image)), threshold=0, target_sizes=[image.shape[:2]]
        )
        count = max(self.model.config.id2label) + 1
        return _by_class(found["boxes"], found["scores"], found["labels"], count)


class Sam(_Network):
    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__(transformers.AutoModelForMaskGeneration, name, revision)

    @torch.inference_mode()
    def __call__(self, image: np.ndarray, boxes: np.ndarray) -> list[dict[str, Any]]:
        """The mask of the object in each box, x0 y0 x1 y1, as COCO's RLE."""
        inputs, found = self.inputs(image, input_boxes=[boxes.tolist()]), []
        embeddings = self.model.get_image_embeddings(inputs.pixel_values)
        sizes = [inputs[key] for key in ("original_sizes", "reshaped_input_sizes") if key in inputs]
        for prompts in inputs.input_boxes.split(_MASKS_AT_ONCE, dim=1):
            outputs = self.model(
                image_embeddings=embeddings, input_boxes=prompts, multimask_output=False
            )
            for logits in outputs.pred_masks.split(1, dim=1):
                (mask,) = self.processor.post_process_masks(logits, *sizes)
                found.append(masks.encode(mask[0, 0].cpu().numpy(), 0, 0, *image.shape[:2]))
        return found


def _by_class(boxes: torch.Tensor, scores: torch.Tensor, classes: Any, count: int) -> Arrays:
    """Scored boxes, with a logit of minus infinity for all classes but their own."""
    spread = torch.nn.functional.one_hot(classes, count) * scores[:, None]
    return _arrays(boxes=boxes, logits=spread.logit())


def _arrays(**tensors: torch.Tensor) -> Arrays:
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
