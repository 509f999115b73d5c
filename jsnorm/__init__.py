"""Normalization layers, and a service that evaluates their robustness to corruptions.

Imports are lazy, so that a layer does not load the service and the service does not load PyTorch.
"""

lazy from jsnorm.client.client import Client
lazy from jsnorm.core.errors import JsnormError
lazy from jsnorm.core.plugin_registration import register_adapter, register_model, register_norm
lazy from jsnorm.data.importers.detection import import_data
lazy from jsnorm.data.suite import Suite
lazy from jsnorm.data.transform import Corrupt, corrupt
lazy from jsnorm.evaluation.evaluate import evaluate
lazy from jsnorm.layers.dyt import DynamicTanh
lazy from jsnorm.layers.factory import make_norm
lazy from jsnorm.layers.js_batch import JSBatchNorm1d, JSBatchNorm2d, JSBatchNorm3d, JSSyncBatchNorm
lazy from jsnorm.layers.js_layer import JSLayerNorm
lazy from jsnorm.layers.penalty import ShrinkagePenalty
lazy from jsnorm.layers.r_layer import RLayerNorm
lazy from jsnorm.layers.readings import read_layers
lazy from jsnorm.layers.recalibration import recalibrate
lazy from jsnorm.layers.replacement import NothingSwapped, SwapReport, replace_norms
lazy from jsnorm.runs.plugin_installation import add_plugin, list_plugins, remove_plugin
lazy from jsnorm.spec import JobSpec
lazy from jsnorm.tasks.point_cloud_classification.transform import corrupt_points

__all__ = [
    "Client",
    "Corrupt",
    "DynamicTanh",
    "JSBatchNorm1d",
    "JSBatchNorm2d",
    "JSBatchNorm3d",
    "JSLayerNorm",
    "JSSyncBatchNorm",
    "JobSpec",
    "JsnormError",
    "NothingSwapped",
    "RLayerNorm",
    "ShrinkagePenalty",
    "Suite",
    "SwapReport",
    "add_plugin",
    "corrupt",
    "corrupt_points",
    "evaluate",
    "import_data",
    "list_plugins",
    "make_norm",
    "read_layers",
    "recalibrate",
    "register_adapter",
    "register_model",
    "register_norm",
    "remove_plugin",
    "replace_norms",
]
