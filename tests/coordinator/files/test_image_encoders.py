"""The models folder gives each of several IP-Adapters its image encoder."""

from dataclasses import replace

from sdnet.lookup.files import with_files_found
from sdnet.lookup.models_folder import ModelsFolder
from sdnet.options import Options
from support.ip_adapters import SMALL, drawn, encoder_shapes, save, write_adapter, write_faceid

OTHER = SMALL._replace(width=SMALL.width * 2)


def test_each_adapter_gets_an_encoder_unless_it_needs_none_or_a_given_one_suits(tmp_path):
    def encoder(name, sizes):
        return str(save(tmp_path / f"{name}.safetensors", drawn(encoder_shapes(sizes))))

    small, other = encoder("clip_vision/small", SMALL), encoder("clip_vision/other", OTHER)
    own = encoder("elsewhere/own", SMALL)
    write_faceid(tmp_path / "ipadapter/face.safetensors")
    for name, sizes in {"a": SMALL, "b": OTHER, "c": SMALL}.items():
        write_adapter(tmp_path / f"ipadapter/{name}.safetensors", plus=True, encoder=sizes)

    options = Options(model="demo", models_dir=tmp_path, ip_adapter=("face", "a", "b", "c"))
    assert with_files_found(options).clip_vision == (small, other)
    assert with_files_found(replace(options, clip_vision=(own,))).clip_vision == (own, other)
    assert with_files_found(replace(options, ip_adapter=("face",))).clip_vision == ()
    assert ModelsFolder(tmp_path, flags=replace(options, clip_vision=(own,))).find("image encoder", "own") == own
