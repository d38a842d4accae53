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


@pytest.fixture(scope="session")
def smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        return huggingface_hub.snapshot_download(
            name,
            allow_patterns=["config.json", "generation_config.json", "model.safetensors", "token*"],
        )
    except OSError as error:
        pytest.skip(f"{name} does not download: {error}")
