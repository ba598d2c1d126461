"""A save loses nothing: not to a kill, another save, a full disk or a model that would not load."""

import errno
import json
import os
import random
import resource
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import twofold
from tests.twofold.integrations.checkpoints.kills import after_each_step, assert_is_clean, seen
from tests.twofold.integrations.checkpoints.published import (
    assert_same,
    layers_of,
    publish,
    settings_of,
    tiny,
)
from tests.twofold.nn.models import tokens, typical_error

pytestmark = pytest.mark.filterwarnings("ignore:transformers cannot read")

SMALL = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
SHARDS = ("1GB", "100KB", "70KB")
UNRELATED = {"tokenizer.json": b"{}", "notes/README.md": b"mine"}


def random_model(convert, rng, kind="llama"):
    source = tiny(kind, **SMALL)
    for x in source.parameters():
        x.data *= rng.uniform(0.5, 2)
    source.generation_config.eos_token_id = rng.randrange(512)
    return convert(source, rng.choice(["tensor", "row"]))


def add_unrelated(folder):
    for name, data in UNRELATED.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


@torch.no_grad()
def assert_loads_as(folder, model):
    again = twofold.from_pretrained(folder)
    assert_same(again, model)
    with warnings.catch_warnings(action="ignore"):
        plain = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert typical_error(plain(tokens("cpu")).logits, model(tokens("cpu")).logits) < 0.1
    ends = {x.generation_config.eos_token_id for x in (again, plain, model)}
    assert len(ends) == 1


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(x, marks=pytest.mark.wide) for x in range(6, 45))]
)
def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(convert, tmp_path, seed):
    pytest.importorskip("compressed_tensors")
    rng, folder = random.Random(seed), tmp_path / "model"
    old, new = (random_model(convert, rng, rng.choice(["llama", "gpt2"])) for _ in range(2))
    old.save_pretrained(folder, max_shard_size=SHARDS[seed // 3 % 3])
    add_unrelated(folder)
    before = seen(folder)

    def save(to=folder):
        new.save_pretrained(to, max_shard_size=SHARDS[seed % 3])

    killed = after_each_step(folder, save, tmp_path / "killed")
    save(tmp_path / "fresh")
    assert_is_clean(folder, after := seen(tmp_path / "fresh") | UNRELATED)
    assert all(seen(each) in (before, after) for each in killed)
    first_new = next(i for i, each in enumerate(killed) if seen(each) == after)
    for i in {first_new - 1, first_new, rng.randrange(len(killed))}:
        assert_loads_as(killed[i], old if i < first_new else new)

    # The next save clears up, and may itself be killed, or fail.
    first = killed[first_new - rng.randrange(2)]
    twice = after_each_step(first, lambda: save(first), tmp_path / "twice")
    assert all(seen(each) in (before, after) for each in twice)
    new.generation_config.temperature = 0.5  # refused once config.json has been written
    for each in rng.sample(killed, 3) + rng.sample(twice, 3):
        expected = seen(each)
        with pytest.raises(ValueError, match="temperature"):
            save(each)
        assert_is_clean(each, expected)


@pytest.mark.parametrize("lacking", ["symlink", "link"])
def test_a_file_system_without_links_gives_no_mixture(convert, tmp_path, monkeypatch, lacking):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    rng, folder = random.Random(0), tmp_path / "model"
    old, new = random_model(convert, rng), random_model(convert, rng)
    old.save_pretrained(folder, max_shard_size="70KB")
    new.save_pretrained(tmp_path / "fresh")
    before, after = seen(folder), seen(tmp_path / "fresh")
    monkeypatch.setattr(os, lacking, refuse)
    killed = after_each_step(folder, lambda: new.save_pretrained(folder), tmp_path / "killed")
    assert_is_clean(folder, after)
    new.generation_config.temperature = 0.5
    for each in (x for x in killed if seen(x) not in (before, after)):
        assert lacking == "symlink" and "config.json" not in seen(each)
        with pytest.raises(ValueError, match="temperature"):
            new.save_pretrained(each)
        assert seen(each, hidden=True) in (before, after)


def test_saves_at_once_take_turns(convert, tmp_path, monkeypatch):
    rng, folder = random.Random(0), tmp_path / "model"
    models = [random_model(convert, rng) for _ in SHARDS]
    for model, size in zip(models, SHARDS, strict=True):
        model.save_pretrained(tmp_path / size, max_shard_size=size)
    whole, looks, replace = [seen(tmp_path / size) for size in SHARDS], [], os.replace
    models[0].save_pretrained(folder)

    def slow(*args):
        replace(*args)
        threading.Event().wait(0.002)
        looks.append(seen(folder) in whole)

    monkeypatch.setattr(os, "replace", slow)
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(lambda x, size: x.save_pretrained(folder, max_shard_size=size), models, SHARDS)
        )
    assert looks and all(looks)
    assert seen(folder, hidden=True) in whole


def test_a_load_that_a_save_overtakes_is_refused(convert, tmp_path, monkeypatch):
    rng = random.Random(0)
    random_model(convert, rng).save_pretrained(tmp_path)
    new, read = random_model(convert, rng), transformers.AutoConfig.from_pretrained

    def overtaken(*args, **kwargs):
        return (read(*args, **kwargs), new.save_pretrained(tmp_path))[0]

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", overtaken)
    with pytest.raises(RuntimeError, match="saved over while it was being loaded"):
        twofold.from_pretrained(tmp_path)


def test_what_an_earlier_checkpoint_left_goes_with_it(convert, tmp_path):
    (source := tiny("llama", **SMALL)).save_pretrained(
        old := tmp_path / "old", max_shard_size="70KB"
    )
    index, shard = old / "model.safetensors.index.json", min(old.glob("model-*"))
    index.write_text(index.read_text().replace(shard.name, "layers-0.safetensors"))
    shard.rename(old / "layers-0.safetensors")
    (old / "hf_quant_config.json").write_text("{}")
    (old / ".partial-k1ll3d_x/old").mkdir(parents=True)
    model = convert(source, "row").model  # which has no generation_config
    for folder in (old, tmp_path / "fresh"):
        model.save_pretrained(folder)
    assert_is_clean(old, seen(tmp_path / "fresh"))


def test_a_float_model_replaces_ours_whole(convert, tmp_path):
    convert(source := tiny("gpt2", **SMALL), "row").save_pretrained(tmp_path / "used")
    for folder in ("used", "fresh"):
        source.save_pretrained(tmp_path / folder, max_shard_size="70KB")
    assert_is_clean(tmp_path / "used", seen(tmp_path / "fresh"))


def test_a_full_disk_is_named_and_loses_nothing(convert, tmp_path):
    (model := random_model(convert, random.Random(0))).save_pretrained(tmp_path)
    before, limits = seen(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (100, 10_000):
        with pytest.raises(OSError, match="File too large") as raised:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
            try:
                with open(os.devnull, "w") as quiet, pytest.MonkeyPatch.context() as patch:
                    patch.setattr("sys.stderr", quiet)
                    model.save_pretrained(tmp_path)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert str(tmp_path) in str(raised.value)
        assert_is_clean(tmp_path, before)


def first(model):
    return next(iter(layers_of(model).values()))


def place(name, *sizes):
    return lambda model: model.set_submodule(name, twofold.nn.Linear(*sizes))


Q = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("kind", "spoil", "words"),
    [
        ("llama", lambda m: first(m).weight_scale[3].fill_(torch.nan), "not finite"),
        ("gpt2", lambda m: first(m).weight_scale[3].fill_(torch.inf), "not finite"),
        ("gpt2", lambda m: first(m.half()).weight_scale.fill_(1e4), "read in torch.float16"),
        ("llama", lambda m: first(m).input_scale.fill_(torch.nan), "input_scale holds values"),
        ("llama", lambda m: first(m).input_scale.zero_(), "input_scale must be above 0"),
        ("llama", lambda m: setattr(first(m), "input_scale", torch.ones(2)), "one number"),
        ("llama", lambda m: setattr(first(m), "weight_scale", torch.ones(3, 1)), "must have shape"),
        ("llama", place(Q, 64, 32, False), "but the config describes"),
        ("llama", place(Q, 64, 64, True), "describes no .*q_proj.bias"),
        ("llama", lambda m: m.model.layers.pop(0) and place("lm_head", 64, 512, False)(m), "lacks"),
        ("llama", lambda m: setattr(m.config, "vocab_size", 500), "but the config describes"),
        ("llama", lambda m: setattr(m.config, "hidden_act", "siluu"), "hidden_act is 'siluu'"),
        ("llama", lambda m: setattr(m.config, "expert_dtype", "fp4"), "expert_dtype is 'fp4'"),
    ],
)
def test_what_would_not_load_is_not_saved(convert, tmp_path, kind, spoil, words):
    (model := convert(tiny(kind, **SMALL), "row", static=True)).save_pretrained(tmp_path)
    before = seen(tmp_path)
    spoil(model)
    with pytest.raises(ValueError, match=words):
        model.save_pretrained(tmp_path)
    assert_is_clean(tmp_path, before)


def test_a_model_and_an_adapter_do_not_share_a_folder(convert, tmp_path):
    peft = pytest.importorskip("peft")
    (model := convert(tiny("llama", **SMALL), "row")).save_pretrained(tmp_path / "model")
    peft.LoraConfig().save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="holds a peft adapter"):
        model.save_pretrained(tmp_path / "adapter")
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="save adapters to another folder"):
        model.save_pretrained(tmp_path / "model")


@pytest.mark.parametrize("origin", ["converted", "loaded"])
def test_saving_the_config_afterwards_keeps_the_settings(convert, tmp_path, origin):
    if origin == "loaded":  # Its config has the settings of another format.
        publish(tiny("llama"), tmp_path / "published", "autofp8")
        model = twofold.from_pretrained(tmp_path / "published")
    else:
        model = convert(tiny("gpt2", **SMALL), "row").transformer
    model.save_pretrained(tmp_path)
    settings, model.config.use_cache = settings_of(tmp_path), False
    model.config.save_pretrained(tmp_path)
    assert settings_of(tmp_path) == settings
    assert json.loads((tmp_path / "config.json").read_text())["use_cache"] is False
    assert_same(twofold.from_pretrained(tmp_path), model)
    if origin == "converted":  # A float model may share this config.
        model.config.save_pretrained(tmp_path / "elsewhere")
        assert "quantization_config" not in (tmp_path / "elsewhere/config.json").read_text()
    edited = transformers.AutoConfig.from_pretrained(tmp_path)
    edited.quantization_config["version"] = "mine"
    edited.save_pretrained(tmp_path)
    assert settings_of(tmp_path)["version"] == "mine"


def test_a_mixture_of_recipes_loads_with_its_head_off_or_on(convert, tmp_path):
    pytest.importorskip("compressed_tensors")
    source = tiny("qwen2", **SMALL).float()  # transformers 5.17 casts no key that it renames.
    model = convert(source, "tensor", skip=["mlp", "o_proj"])
    twofold.convert(model, "row", skip="o_proj")
    autos = transformers.AutoModel, transformers.AutoModelForCausalLM
    for saved, auto, like in zip((model, model.model), autos, (source.model, source), strict=True):
        saved.save_pretrained(tmp_path)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            plain, report = auto.from_pretrained(tmp_path, output_loading_info=True)
            assert not any(report.values())
            found, expected = (x(tokens("cpu"))[0] for x in (plain, like))
        assert typical_error(found, expected) < 0.1
