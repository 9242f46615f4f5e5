import pytest
from small_models import model_of


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return model_of("llama", tmp_path_factory.mktemp("llama"), logits=True)
