"""Print the documented Python API's signatures and results as JSON. Run it in a `Site`."""

import inspect
import json
from importlib.metadata import entry_points
from importlib.util import find_spec

import numpy as np
from scene import START_TIME, get_people

from floorflow_edge.sources.frame import DepthFrame
from floorflow_hub.patterns import Findings, Fit, discover, self_expression
from floorflow_hub.predictor import Predictor

UNDOCUMENTED_PARAMETERS = "duals", "share_read"
PREDICTION_FIELDS = (
    *("ids", "places", "zones", "origins", "destinations", "confidence", "next_zones"),
    *("next_chances", "seconds_to_next", "delays", "detours", "valences"),
)


def describe_parameters(function):
    """Return each parameter's position, unless it is keyword-only, and its default."""
    return {
        name: {
            "index": None if parameter.kind is parameter.KEYWORD_ONLY else index,
            "default": "required" if parameter.default is parameter.empty else parameter.default,
        }
        for index, (name, parameter) in enumerate(inspect.signature(function).parameters.items())
        if name not in UNDOCUMENTED_PARAMETERS
    }


def describe_api():
    callables = {
        "discover": discover,
        "self_expression": self_expression,
        "Findings": Findings,
        "Fit": Fit,
        "Predictor": Predictor,
        "Predictor.update": Predictor.update,
        "DepthFrame": DepthFrame,
    }
    error_types = {}
    for name in ("discover", "self_expression"):
        try:
            callables[name]([1, 2, 3])
        except ValueError:
            error_types[name] = "ValueError"
    return {
        "parameters": {name: describe_parameters(each) for name, each in callables.items()},
        "error_types": error_types,
        "source_schemes": {each.name: True for each in entry_points(group="floorflow.sources")},
        "has_training_package": find_spec("floorflow_sim.training") is not None,
    }


def describe_predictions():
    predictor = Predictor(folder="hub-data", area="hall")
    for second in range(100, 108):
        people = np.array(get_people(second))
        result = predictor.update(
            time=START_TIME + second, ids=people[:, 0].astype(int), places=people[:, 1:]
        )
    return {
        "zones": predictor.zones.round(6).tolist(),
        "entrances": list(predictor.entrances),
        "result": {
            name: np.nan_to_num(getattr(result, name), nan=-1).round(6).tolist()
            for name in PREDICTION_FIELDS
        },
    }


print(json.dumps({"api": describe_api(), "predictions": describe_predictions()}))
