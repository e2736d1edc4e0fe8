"""DMC-Subtle (R2-Dreamer): five control tasks in which the object that matters is tiny."""

from importlib import import_module
from typing import Any, NamedTuple
from xml.etree import ElementTree


class Subtle(NamedTuple):
    """A standard task, and which of its lengths are scaled."""

    domain: str
    task: str
    scale: float
    in_model: tuple[tuple[str, str], ...] = ()  # An element's path in the XML, and its attribute.
    in_task: str | None = None  # An attribute of the task, which writes it into the model at each reset.


SUBTLE = {
    "ball_in_cup_catch_subtle": Subtle(
        "ball_in_cup", "catch", 1 / 12, (("geom[@name='ball']", "size"), ("spatial[@name='string']", "width"))
    ),
    "cartpole_swingup_subtle": Subtle("cartpole", "swingup", 1 / 20, (("default[@class='pole']/geom", "size"),)),
    "finger_turn_subtle": Subtle("finger", "turn_hard", 1 / 2, in_task="_target_radius"),
    "point_mass_subtle": Subtle(
        "point_mass", "easy", 1 / 6, (("geom[@name='target']", "size"), ("geom[@name='pointmass']", "size"))
    ),
    "reacher_subtle": Subtle("reacher", "hard", 1 / 3, in_task="_target_size"),
}


def shrink(env: Any, subtle: Subtle) -> None:
    """Turn the standard task's dm_control environment into the subtle one."""
    if subtle.in_task:
        setattr(env.task, subtle.in_task, getattr(env.task, subtle.in_task) * subtle.scale)
        return
    # The model is compiled again, since masses and inertias follow from the sizes.
    xml, assets = import_module(f"dm_control.suite.{subtle.domain}").get_model_and_assets()
    model = ElementTree.fromstring(xml)
    for path, attribute in subtle.in_model:
        (element,) = model.findall(f".//{path}")
        element.set(attribute, str(float(element.attrib[attribute]) * subtle.scale))
    env.physics.reload_from_xml_string(ElementTree.tostring(model), assets)
