import msgspec
import pytest

from tests.helpers import ROOT
from training.delg.config import DelgConfig
from training.semantic.config import SemanticConfig
from training.siamese.config import SiameseConfig


@pytest.mark.parametrize("kind", [DelgConfig, SemanticConfig, SiameseConfig])
def test_the_manual_has_every_setting(kind):
    _, shared, *sections = (ROOT / "docs/settings.md").read_text().split("\n## ")
    paper = kind.__name__.removesuffix("Config").lower()
    (own,) = [section for section in sections if section.startswith(f"`embedx train {paper}`")]
    keys = [key for table in msgspec.to_builtins(kind()).values() for key in table]
    assert [key for key in keys if f"`{key}`" not in shared + own] == []
