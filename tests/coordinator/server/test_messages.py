"""How errors and warnings are worded for the page."""

import re

import pytest

from sdnet.server.https import STATIC
from sdnet.server.messages import axis_label, page_sentence
from sdnet_proto.errors import Flag, Problem


@pytest.mark.parametrize(
    ("problem", "sentence"),
    [
        (
            Problem.of(Flag("cfg_scale"), " is too high", remedy="lower it", usage="try -x"),
            "Guidance is too high; lower it.",
        ),
        (Problem.of("it needs ", Flag("type"), " f32"), "It needs the server's --type f32."),
        (Problem.of("it is over ", Flag("max_request")), "It is over the server's --max-request."),
        (Problem.of("it is not in ", Flag("models_dir")), "It is not in the server's models folder."),
        (Problem.of("it is not in ", Flag("lora_model_dir")), "It is not in the server's LoRA folder."),
        (Problem.of("unet-box holds no unet --vae"), "unet-box holds no unet --vae."),
        (Problem.of("phone: it is gone"), "phone: it is gone."),
        (Problem.of("ink.safetensors is cut short"), "ink.safetensors is cut short."),
        (Problem.of("sdnet has none", remedy="did you mean 'a'?"), "sdnet has none; did you mean 'a'?"),
    ],
)
def test_flags_become_labels_and_names_stay_as_they_are(problem, sentence):
    assert page_sentence(problem) == sentence


def test_a_grid_calls_each_setting_what_the_list_under_compare_does():
    template = (STATIC / "index.html").read_text().partition('id="vary-template"')[2].partition("</template>")[0]
    labels = dict(re.findall(r'<option value="([a-z-]+)"[^>]*>([^<]+)', template))
    assert len(labels) > 10 and {flag: axis_label(flag) for flag in labels} == labels
    assert axis_label("lora 2") == "LoRA 2"
