import pytest
import yaml
from commands import DATA, needs_data
from split_parts import party_file
from torch import nn

from hansa import InputError
from hansa.vertical import Party
from hansa.vertical.party_file import read_party

GONE = object()
LOSS = {"inputs": [{"name": "h"}], "output": {"name": "loss"}}


def changed(path, value):
    settings = place = party_file("h y", "loss", {"loss": None}, {"loss": (None, "h")})
    *steps, last = [int(step) if step.isdigit() else step for step in path.split(".")]
    for step in steps:
        place = place[step]
    if value is GONE:
        del place[last]
    else:
        place[last] = value
    return settings


@needs_data
@pytest.mark.filterwarnings("error")
def test_every_real_file_loads_from_its_path_and_from_its_parsed_form():
    paths = sorted((DATA / "party-yaml").glob("*/*.yaml"))
    assert len(paths) == 14
    for path in paths:
        assert read_party(path) == read_party(yaml.safe_load(path.read_text()))
    squeezed = ("min_max", 6)
    assert read_party(DATA / "party-yaml/pangu/head_https.yaml").compression() == {
        "hidden_states": squeezed,
        "word_table": squeezed,
        "attention_mask": ("bit_pack", 1),
    }


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("role", GONE, "`role`"),
        ("role", "king", "`role`"),
        ("opts", GONE, "`opts`"),
        ("model.eval_net", GONE, "`eval_net`"),
        ("model.train_net.inputs", [], "`model.train_net.inputs`"),
        ("model.train_net.inputs.0.name", GONE, "`model.train_net.inputs[0]`"),
        ("model.train_net.inputs.1.name", "h", "`model.train_net.inputs` has `h` twice"),
        ("model.eval_net.inputs.0.compress_type", "zip", "`model.eval_net.inputs[0].compress_type`"),
        ("model.eval_net.inputs.0", {"name": "h", "compress_type": "min_max", "bit_num": 9}, "inputs[0].bit_num`"),
        ("opts.0.type", "CustomizedAdam", "`opts[0].type`"),
        ("opts.0", {"type": "LBFGS", "grads": [LOSS], "hyper_parameters": {}}, "LBFGS runs"),
        ("opts.0.hyper_parameters", GONE, "`opts[0].hyper_parameters`"),
        ("opts.0.hyper_parameters.speed", 3, "`opts[0].hyper_parameters`"),
        ("opts.0.hyper_parameters.loss_scale", 0, "`opts[0].hyper_parameters.loss_scale`"),
        ("opts.0.params", [{"name": "wide"}], "`opts[0].params` has `wide`"),
        ("opts.0.grads.0.sens", [1], "`opts[0].grads[0].sens`"),
        ("opts.0.grads.0.output.name", "los", "`opts[0].grads[0].output`"),
        ("grad_scalers.0.inputs.0.name", "g", "`grad_scalers[0].inputs`"),
        ("privcy", {"label_dp": {"eps": 1}}, "`privcy` would protect nothing"),
        ("Privacy", {"label_dp": {"eps": 1}}, "`Privacy` would protect nothing"),
        ("label_dp", {"eps": 1}, "`label_dp` would protect nothing"),
        ("model.privacy", {"label_dp": {"eps": 1}}, "`model.privacy` would protect nothing"),
        ("privacy", {"label_db": {"eps": 1}}, "`privacy.label_db`"),
        ("privacy", {"label_dp": {"eps": None}}, "`privacy.label_dp.eps`"),
        ("privacy", {"label_dp": {"eps": float("nan")}}, "`privacy.label_dp.eps`"),
        ("privacy", {"embedding_dp": {"eps": -1}}, "`privacy.embedding_dp.eps`"),
        ("privacy", {"embedding_dp": {"epsilon": 1}}, "`privacy.embedding_dp`"),
    ],
)
def test_a_bad_file_names_the_key_at_fault(path, value, words):
    with pytest.raises(InputError) as caught:
        Party(changed(path, value), nn.Linear(1, 1))
    assert words in str(caught.value)


@pytest.mark.parametrize("path", ["model.train_net.inputs.0.compression", "embedding_dim"])
def test_an_unknown_key_is_ignored_with_a_warning(path):
    with pytest.warns(UserWarning, match=path.rpartition(".")[2]):
        assert read_party(changed(path, 8)) == read_party(changed("role", "follower"))


def test_wrong_types_are_type_errors(tmp_path):
    (tmp_path / "p.yaml").write_text(yaml.safe_dump(changed("privacy", {"label_dp": {"eps": "much"}})))
    with pytest.raises(TypeError, match=r"p\.yaml: `privacy.label_dp.eps`"):
        read_party(tmp_path / "p.yaml")
    with pytest.raises(TypeError, match="`network`"):
        Party(changed("role", "leader"), lambda h, y: h)


def test_compression_of_one_name_must_agree():
    settings = changed("model.train_net.inputs.0.compress_type", "min_max")
    assert read_party(settings).compression() == {"h": ("min_max", 8)}
    settings["model"]["eval_net"]["inputs"][0] |= {"compress_type": "min_max", "bit_num": 4}
    with pytest.raises(InputError, match=r"eval_net.inputs\[0\]` compresses `h` otherwise"):
        read_party(settings)


def test_exponents_need_no_point_and_eps_is_capped(tmp_path):
    text = yaml.safe_dump(changed("privacy", {"label_dp": {"eps": 1000}})).replace("0.1", "1e-8")
    (tmp_path / "p.yaml").write_text(text)
    party = Party(tmp_path / "p.yaml", nn.Linear(1, 1))
    assert party.optimizers[0].param_groups[0]["lr"] == 1e-8
    assert party.privacy_cost(epochs=3)["label_dp"] == 300


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (ALIASES, "100,000 values"),
        ("a: &a [*a]", "nested 16 deep"),
        ("[" * 100 + "]" * 100, "nested 16 deep"),
        ("#" * 2**21, "1,048,576 bytes"),
        ("role: leader\nrole: follower", "line 2 repeats a key"),
        ("role: !!python/name:len", "not valid YAML"),
        ("role: 2020-13-01", "not valid YAML"),
        ("", "has the keys"),
        ("role: !!bool maybe", "not valid YAML"),
        (r'role: "\U00110000"', "not valid YAML"),
        (r'role: "\ud800"', "line 1 has an escape"),
        ("role: 1" + ":1" * 1000, "1,000 digits"),
        (f"a: &a {'x' * 2**19}\nb: [*a, *a]", "aliases written out"),
    ],
    ids=range(13),
)
def test_files_past_the_limits_are_refused(tmp_path, text, words):
    (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(InputError, match=words):
        read_party(tmp_path / "p.yaml")
