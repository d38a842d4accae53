import huggingface_hub
import pytest
import transformers

transformers.logging.disable_progress_bar()


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    folder = tmp_path / "my données"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("BUILD_WORKING_DIRECTORY", str(folder))


def download(name):
    try:
        return huggingface_hub.snapshot_download(
            name,
            allow_patterns=["config.json", "generation_config.json", "model.safetensors", "token*"],
        )
    except OSError as error:
        pytest.skip(f"{name} does not download: {error}")


@pytest.fixture(scope="session")
def smollm2():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def gpt2():
    return download("openai-community/gpt2")
