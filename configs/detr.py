"""The settings of DETR. The defaults are the paper's."""

from typing import Self

from pydantic import model_validator

from configs.schema import Params
from configs.section import Count, Decay, NonNegative, Section, setting


class Transformer(Section):
    num_queries: Count = setting(100, "The number of queries, which caps the objects per image.")
    hidden_size: Count = setting(256, "The number of channels in each transformer token.")
    num_heads: Count = setting(8, "The number of attention heads.")
    feedforward_size: Count = setting(2048, "The hidden width of each feed-forward block.")
    num_encoder_layers: Count = setting(6, "The number of encoder layers.")
    num_decoder_layers: Count = setting(6, "The number of decoder layers.")
    dropout: Decay = setting(0.1, "The dropout rate on each residual branch in training.")

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if self.hidden_size % self.num_heads or self.hidden_size % 4:
            raise ValueError("hidden_size must be a multiple of num_heads and of 4")
        return self


class SetLoss(Section):
    class_weight: NonNegative = setting(1.0, "The weight of the class loss and matching cost.")
    l1_weight: NonNegative = setting(5.0, "The weight of the L1 box loss and matching cost.")
    giou_weight: NonNegative = setting(2.0, "The weight of the GIoU loss and matching cost.")
    no_object_weight: NonNegative = setting(0.1, "The class loss weight of unmatched queries.")
    auxiliary: bool = setting(True, "Apply the loss to every decoder layer, not only the last.")


class DetrParams(Params):
    type: str = setting("detr", Params.model_fields["type"].description or "")
    detr: Transformer = Transformer()
    detr_loss: SetLoss = SetLoss()

    @property
    def has_nms(self) -> bool:
        return False

    def object_limits(self) -> dict[str, str]:
        advice = "For images as crowded as these, use retinanet.yaml."
        return super().object_limits() | {"detr.num_queries": advice}
