"""A request lists the models folder no more often than it must."""

import pytest

from sdnet.lookup.models_folder import ModelsFolder
from sdnet.server.page_jobs import JobReader, PageJob
from sdnet.server.schemas import Txt2Img
from sdnet_proto.errors import SdnetError


def test_a_request_lists_a_folder_once_and_too_large_a_grid_lists_none(serving, tmp_path, monkeypatch):
    (tmp_path / "Lora").mkdir()
    for number in range(100):
        (tmp_path / f"Lora/f{number}.safetensors").touch()
    names, listed, listing = [f"f{number}" for number in range(100)], [], ModelsFolder.listing
    with serving() as service:
        service.settings.library = ModelsFolder(tmp_path)
        monkeypatch.setattr(ModelsFolder, "listing", lambda self, kind: listed.append(kind) or listing(self, kind))
        model = {"override_settings": {"sd_model_checkpoint": "demo"}}
        for axis in (",".join(names), "|".join(names), ",".join(["f1"] * 100)):
            with pytest.raises(SdnetError, match="100"):
                service.submit(Txt2Img(vary=[f"lora={axis}"], **model), "127.0.0.1")
            with pytest.raises(SdnetError, match="100"):
                JobReader(service.settings, service.uploads).options(PageJob(vary=[f"lora={axis}"], model="demo"))
        assert not listed

        for request in ({"vary": ["lora=" + ",".join(names[:60])]}, {"lora": [{"path": each} for each in names[:30]]}):
            with pytest.raises(SdnetError, match=r"f0\.safetensors"):
                service.submit(Txt2Img(**request), "127.0.0.1")
        reader = JobReader(service.settings, service.uploads)
        for name in names:
            reader.options(PageJob(lora=[{"name": name}]))
        assert listed.count("LoRA") == 3
