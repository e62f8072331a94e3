"""Train a planner from a dataset to a checkpoint, with no simulator."""

from .config import StageConfig, TrainConfig
from .critics.critic import Critic
from .offline import read_offline_report
from .segment_dataset import SegmentDataset
from .stage import Stage
from .training import train

__all__ = ["Critic", "SegmentDataset", "Stage", "StageConfig", "TrainConfig", "read_offline_report", "train"]
