import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
import yaml

from factcurve.studies import load_study, memorize
from fictional_knowledge import InputError, save_facts
from injection import load_config, run
from injection.config import ModelConfig
from injection.model_folders import is_olmo_checkpoint
from injection.models import resolve_model
from injection.plan import make_plan
from tests.injection.olmo_cases import FIXTURE
from tests.tiny import tiny_facts, tiny_model, tiny_tokenizer, write_run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("command", [("facts", "check"), ("score", "--facts")])
@pytest.mark.parametrize(
    "options", [["--model", "https://example.org/m"], ["--model", "m", "--tokenizer", "s3://b/t"]]
)
def test_a_url_is_refused_in_words(cli, tmp_path, command, options):
    save_facts(tiny_facts(), tmp_path / "facts.json")
    found = cli(*command, tmp_path / "facts.json", *options)
    assert found.code == 2 and "is a URL" in found.err


def test_every_command_and_study_finds_an_olmo_checkpoints_tokenizer(cli, tmp_path):
    shutil.copytree(FIXTURE / "step4-unsharded", tmp_path / "olmo")
    tiny_tokenizer().backend_tokenizer.save(str(tmp_path / "olmo/tokenizer.json"))
    save_facts(tiny_facts(), tmp_path / "facts.json")
    for command in (("facts", "check"), ("score", "--facts")):
        assert cli(*command, tmp_path / "facts.json", "--model", tmp_path / "olmo", "--json").json
    stage = {"data": {"source": "facts", "path": "facts.json", "count": 2}, "epochs": 1}
    study = {
        "out": "out",
        "model": {"name": "olmo"},
        "train": {"batch_size": 2, "lr": 0.01},
        "stages": [stage] * 2,
    }
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    report = memorize.run(load_study(memorize.MemorizeConfig, tmp_path / "study.yaml"))
    assert report.data["methods"][0]["method"] == "none" and (tmp_path / "out/report" / report.page).exists()


def source(path, **settings):
    return resolve_model(ModelConfig.model_validate({"name": str(path), **settings}, context={"base": path}))


def logits(model):
    with torch.no_grad():
        return model.eval()(torch.arange(9)[None]).logits


def test_a_run_and_its_checkpoints_are_models(tmp_path):
    run(load_config(write_run(tmp_path, train={"steps": 4}, model={"eos_token": "a"})))
    out = tmp_path / "out"
    (tmp_path / "link").symlink_to(out / "checkpoints/step-3")
    paths = {out: 4, out / "checkpoints": 4, out / "checkpoints/step-3": 3, tmp_path / "link": 3}
    for path, step in paths.items():
        found = source(path)
        assert (found.run.folder, found.run.step, found.tokenizer().eos_token) == (out, step, "a")
        saved = safetensors.torch.load_file(out / f"checkpoints/step-{step}/0.safetensors")["weight"]
        assert torch.equal(next(found.load().parameters()), saved)
    with pytest.raises(InputError, match="only at 3, 4"):
        source(out / "checkpoints/step-2")
    shutil.rmtree(tmp_path / "model")
    with pytest.raises(InputError, match="no longer there"):
        source(out).tokenizer()


def test_an_adapter_is_merged_into_its_base(tmp_path):
    peft = pytest.importorskip("peft")
    tiny_model("llama").save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    base = source(tmp_path / "base").load()
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(base, settings)
    adapted.save_pretrained(tuned := tmp_path / "tuned")
    model = source(tuned).load()
    torch.testing.assert_close(logits(model), logits(adapted), atol=1e-4, rtol=0)
    assert not torch.allclose(logits(model), logits(tiny_model("llama")), atol=0.01)
    assert {n for n, p in model.named_parameters() if p.requires_grad} == set(
        tiny_model("llama").state_dict()
    )
    assert len(source(tuned).tokenizer()) == len(tiny_tokenizer())

    weights = safetensors.torch.load_file(tuned / "adapter_model.safetensors")
    (tuned / "adapter_model.safetensors").unlink()
    safetensors.torch.save_file(dict(list(weights.items())[1:]), tuned / "adapter_model.safetensors")
    with pytest.raises(InputError, match="missing adapter keys"):
        source(tuned).load()
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(InputError, match="Correct base_model_name_or_path"):
        source(tuned)
    shutil.copy(tmp_path / "moved/model.safetensors", tuned)
    with pytest.raises(InputError, match="both an adapter and a whole model"):
        source(tuned)


@pytest.mark.parametrize("form", ["kept", "cleaned", "first release", "shards"])
def test_a_folder_of_hf_olmos_converter_opens(tmp_path, form):
    folder = shutil.copytree(FIXTURE / "step4-unsharded", tmp_path / "olmo")
    tiny_tokenizer().backend_tokenizer.save(str(folder / "tokenizer.json"))
    expected = logits(source(FIXTURE / "step4-unsharded").load())
    config = yaml.safe_load((folder / "config.yaml").read_text())["model"]
    config |= {"architectures": ["OLMoForCausalLM"], "use_cache": True, "transformers_version": "4.37.1"}
    config["model_type"] = "olmo" if form == "first release" else "hf_olmo"
    (folder / "config.json").write_text(json.dumps(config))
    weights = {f"model.{name}": value for name, value in torch.load(folder / "model.pt").items()}
    if form == "shards":
        places = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(weights)}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        for file in set(places.values()):
            safetensors.torch.save_file(
                {n: w for n, w in weights.items() if places[n] == file}, folder / file
            )
    else:
        torch.save(weights, folder / "pytorch_model.bin")
    for name in () if form == "kept" else ("config.yaml", "model.pt"):
        (folder / name).unlink()
    assert torch.equal(logits(source(folder).load()), expected)
    assert source(folder).tokenizer().eos_token_id == 7
    assert is_olmo_checkpoint(folder) == (form == "kept")


LLAMA = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 32}
CUSTOM = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": {"model": {}}, "model_and_optim/.metadata": ""}, "convert_checkpoint_to_hf.py"),
        ({"config.json": {"model": {}, "_CLASS_": "ExperimentConfig"}, "model.pt": ""}, "OLMo-core"),
        ({".metadata": "", "__0_0.distcp": ""}, "torch.distributed"),
        ({"latest": "", "global_step9/mp_rank_00_model_states.pt": ""}, "DeepSpeed or GPT-NeoX"),
        ({"params.json": {}, "consolidated.00.pth": ""}, "Meta's or Mistral's"),
        ({"model-q4.gguf": ""}, "GGUF"),
        ({"study.json": {}, "config.resolved.yaml": ""}, "a study's folder"),
        ({"checkpoint.json": {}, "0.safetensors": ""}, "without its run"),
        ({"checkpoint-500/config.json": LLAMA}, "such as .*checkpoint-500"),
        ({"snapshots/abc/config.json": LLAMA}, "such as .*snapshots/abc"),
        ({"model.safetensors": ""}, "has no config.json"),
        ({"config.json": "{"}, "not valid JSON"),
        ({"config.json": CUSTOM}, "code of its own"),
        ({"config.json": {"model_type": "bert", "architectures": ["BertForMaskedLM"]}}, "not a causal"),
        ({"config.json": LLAMA, "model.safetensors": "version https://git-lfs"}, "Git LFS pointer"),
        ({"config.json": LLAMA | {"quantization_config": {"quant_method": "gptq", "bits": 4}}}, "quantized"),
    ],
)
def test_a_folder_that_cannot_be_read_is_told_what_it_is(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(InputError, match=message) as error:
        source(tmp_path).load()
    assert "pip install" not in str(error.value) and "trust_remote_code" not in str(error.value)


def test_a_missing_tokenizer_is_not_blamed_on_a_missing_package(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="holds no tokenizer"):
        source(tmp_path).tokenizer()


def test_a_sentencepiece_tokenizer_names_its_package(tmp_path, monkeypatch):
    monkeypatch.setattr("injection.pretrained.find_spec", lambda _: None)
    tiny_model("llama").save_pretrained(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>")
    with pytest.raises(InputError, match="pip install sentencepiece"):
        source(tmp_path).tokenizer()


@pytest.mark.parametrize(("size", "tied"), [(385, False), (448, True), (321, False)])
def test_an_adapter_brings_its_resized_vocabulary(tmp_path, size, tied):
    peft = pytest.importorskip("peft")
    tiny_model("llama", tie_word_embeddings=tied).save_pretrained(tmp_path / "base")
    base = source(tmp_path / "base").load()
    base.resize_token_embeddings(size, mean_resizing=False)
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(base, settings)
    adapted.save_pretrained(tmp_path / "tuned", save_embedding_layers=True)
    assert source(tmp_path / "tuned").architecture().vocab_size == size
    torch.testing.assert_close(logits(source(tmp_path / "tuned").load()), logits(adapted), atol=1e-4, rtol=0)
    if size == 385:
        file = tmp_path / "tuned/adapter_model.safetensors"
        weights = safetensors.torch.load(file.read_bytes())
        safetensors.torch.save_file({n: w for n, w in weights.items() if "lm_head" not in n}, file)
        with pytest.raises(InputError, match="would be random"):
            source(tmp_path / "tuned").load()


def test_gemma_2_keeps_its_soft_cap_where_transformers_would_pick_sdpa(tmp_path, monkeypatch):
    eager = tiny_model("gemma2", attn_logit_softcapping=1.0, query_pre_attn_scalar=8)
    eager.set_attn_implementation("eager")
    eager.save_pretrained(tmp_path)
    monkeypatch.setattr(type(eager).__mro__[1], "_supports_sdpa", True)  # as up to 5.16
    assert type(eager).from_pretrained(tmp_path).config._attn_implementation == "sdpa"
    assert torch.equal(logits(source(tmp_path).load()), logits(eager))


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_a_model_that_nests_its_text_model_is_planned(tmp_path, family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a later transformers")
    path = write_run(tmp_path, "llama")
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path / "model")
    costs = make_plan(load_config(path)).costs
    assert costs.memory.weights == 4 * costs.parameters > 4 * 10**9 and costs.memory.activations > 0
