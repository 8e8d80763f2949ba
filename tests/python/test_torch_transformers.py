"""Unmodified Hugging Face, timm and diffusers models on the device, beside local PyTorch.

The configurations are small. OPWIRE_ALL_MODELS=1 downloads and runs the pretrained ones too.
"""

import copy
import os

import pytest

import opwire
from torch_support import (
    assert_close,
    assert_module_matches,
    assert_same_on_device,
    count_since,
    randn,
    to_device,
    torch,
)

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("device")
needs_download = pytest.mark.skipif(
    not os.environ.get("OPWIRE_ALL_MODELS"), reason="set OPWIRE_ALL_MODELS=1"
)

TOLERANCE = 2e-4
SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
SEQUENCE_TO_SEQUENCE = {
    "d_model": 32,
    **{f"{half}_layers": 1 for half in ("encoder", "decoder")},
    **{f"{half}_attention_heads": 2 for half in ("encoder", "decoder")},
    **{f"{half}_ffn_dim": 48 for half in ("encoder", "decoder")},
}
TOKENS = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
CONFIGS = {
    "bert": SIZES | TOKENS,
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48, "vocab_size": 99},
    "roberta": SIZES | TOKENS,
    "deberta-v2": SIZES | TOKENS | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4} | TOKENS,
    "llama": SIZES | TOKENS | {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "mixtral": SIZES | TOKENS | {"num_key_value_heads": 2, "num_local_experts": 4},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4} | TOKENS,
    "whisper": SEQUENCE_TO_SEQUENCE
    | TOKENS
    | {"max_source_positions": 20, "decoder_start_token_id": 1},
    "vit": SIZES | {"image_size": 32, "patch_size": 8},
    "dinov2": SIZES | {"image_size": 56, "patch_size": 8},
}


def make_model(name, kind="AutoModel", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name] | options)
    return getattr(transformers, kind).from_config(config).eval()


def make_text(length=11, seed=0):
    ids = torch.randint(3, 99, (3, length), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(length) < torch.tensor([[length], [length - 4], [3]])).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def make_inputs(model, image_size=32):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": randn(2, 3, image_size, image_size).float()}
    inputs = make_text()
    if model.main_input_name == "input_features":
        shape = 3, model.config.num_mel_bins, 2 * model.config.max_source_positions
        inputs = {"input_features": randn(*shape).float()}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = make_text(5)["input_ids"]
    return inputs


@pytest.mark.parametrize("name", CONFIGS)
def test_outputs_and_gradients_match(name):
    model = make_model(name)
    assert_module_matches(model, tolerance=TOLERANCE, **make_inputs(model))


def test_detr_matches():
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"]
    )
    config = transformers.DetrConfig(
        backbone_config=backbone, num_queries=5, **SEQUENCE_TO_SEQUENCE
    )
    model = transformers.DetrForObjectDetection(config).eval()
    assert_module_matches(model, tolerance=TOLERANCE, **make_inputs(model, 64))


def assert_generation_matches(model, inputs, **options):
    def generate(device):
        moved = copy.deepcopy(model).to(device)
        return moved.generate(**to_device(inputs, device), do_sample=False, **options)

    assert_same_on_device(generate)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", {}),
        ("llama", {"repetition_penalty": 1.3}),
        ("llama", {"cache_implementation": "static"}),
        ("llama", {"num_beams": 3}),
        ("t5", {"decoder_start_token_id": 0}),
    ],
)
def test_generation_matches(name, options):
    kind = "AutoModelForSeq2SeqLM" if name == "t5" else "AutoModelForCausalLM"
    model = make_model(name, kind, initializer_range=0.5)
    inputs = {name: tensor.flip(1) for name, tensor in make_text().items()}
    assert_generation_matches(model, inputs, max_new_tokens=8, **options)


def test_generation_keeps_its_cache_on_the_server():
    model = make_model("llama", "AutoModelForCausalLM").to("opwire")
    ids = make_text()["input_ids"][:1].to("opwire")
    options = {"min_new_tokens": 20, "max_new_tokens": 20, "do_sample": True, "top_p": 0.9}
    model.generate(ids, **options)
    before = opwire.torch.get_stats()
    model.generate(ids[:, :9], **options)
    counts = count_since(before)
    assert counts.round_trips <= 2 * 20
    assert counts.bytes_sent + counts.bytes_received < 20 * 1024
    assert counts.graph_cache_misses <= 4


def test_remote_generates_on_the_server(client):
    model, inputs = make_model("gpt2", "AutoModelForCausalLM"), make_text()["input_ids"][:1]
    before = opwire.torch.get_stats()
    actual = opwire.torch.remote(model, client).generate(inputs, max_new_tokens=5)
    assert count_since(before).requests >= 5
    assert_close(actual, model.generate(inputs, max_new_tokens=5))


def assert_lora_training_matches(model, learning_rate=0.1):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))

    def train(device):
        moved, inputs = copy.deepcopy(model).to(device), to_device(make_text(), device)
        optimizer, losses = torch.optim.SGD(moved.parameters(), learning_rate), []
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(moved(**inputs, labels=inputs["input_ids"]).loss)
            losses[-1].backward()
            optimizer.step()
        return losses, [each for each in moved.parameters() if each.requires_grad]

    assert_same_on_device(train, TOLERANCE)


def test_lora_training_matches():
    assert_lora_training_matches(make_model("llama", "AutoModelForCausalLM"))


def test_compiled_training_matches():
    model = make_model("bert", "AutoModelForMaskedLM")

    def train(device):
        moved = copy.deepcopy(model).to(device)
        forward = torch.compile(moved, backend="opwire") if device == "opwire" else moved
        optimizer, losses = torch.optim.SGD(moved.parameters(), 0.1), []
        for seed, length in enumerate((11, 11, 9, 13, 9)):
            inputs = to_device(make_text(length, seed), device)
            optimizer.zero_grad()
            losses.append(forward(**inputs, labels=inputs["input_ids"]).loss)
            losses[-1].backward()
            optimizer.step()
        return losses, list(moved.parameters())

    assert_same_on_device(train, TOLERANCE)


def test_save_pretrained_keeps_tied_weights_tied(tmp_path):
    model = make_model("llama", "AutoModelForCausalLM")
    moved = copy.deepcopy(model).to("opwire")
    assert moved.lm_head.weight is moved.model.embed_tokens.weight
    with torch.no_grad():
        for each in (*model.parameters(), *moved.parameters()):
            each.mul_(2)
    moved.save_pretrained(tmp_path)
    for loaded in (
        type(model).from_pretrained(tmp_path).to("opwire").train(),
        type(model).from_pretrained(tmp_path, device_map="opwire"),
    ):
        assert loaded.device.type == "opwire"
        assert_close(loaded.state_dict(), model.state_dict())


def test_a_trainer_evaluates_and_resumes_from_a_checkpoint(tmp_path, monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    no_dropout = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
    model = make_model("distilbert", "AutoModelForSequenceClassification", **no_dropout)
    examples = [
        {"input_ids": make_text(seed=seed)["input_ids"][0], "labels": seed % 2} for seed in range(8)
    ]

    def train(device):
        monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", device)
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        arguments = transformers.TrainingArguments(
            tmp_path / device,
            max_steps=4,
            save_steps=2,
            eval_strategy="steps",
            eval_steps=2,
            per_device_train_batch_size=4,
            learning_rate=1e-2,
            adam_epsilon=1e-3,
            disable_tqdm=True,
            report_to=[],
        )
        results = []
        for checkpoint in (None, str(tmp_path / device / "checkpoint-2")):
            trainer = transformers.Trainer(
                copy.deepcopy(model), arguments, train_dataset=examples, eval_dataset=examples
            )
            trainer.train(checkpoint)
            assert trainer.model.device.type == device
            results += torch.tensor(trainer.evaluate()["eval_loss"]), trainer.model.state_dict()
        return results

    assert_same_on_device(train, TOLERANCE)


def test_a_diffusers_unet_matches():
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=12,
        norm_num_groups=4,
    )
    inputs = randn(2, 4, 8, 8), torch.tensor([3, 700]), randn(2, 5, 12)
    assert_module_matches(model.double(), *inputs, tolerance=TOLERANCE)


SMALL_TIMM_MODELS = (
    "test_byobnet",
    "test_convnext",
    "test_efficientnet_gn",
    "test_nfnet",
    "test_vit3",
    "test_mambaout",
)
TIMM_FAMILIES = (
    *("resnet18", "efficientnet_b0", "mobilenetv4_conv_small", "convnextv2_atto", "regnety_002"),
    *("vit_tiny_patch16_224", "swin_tiny_patch4_window7_224", "levit_128s", "mobilevit_xxs"),
    *("maxvit_tiny_rw_224", "coatnet_nano_rw_224", "poolformer_s12", "eva02_tiny_patch14_224"),
    *(
        "xcit_nano_12_p16_224",
        "mixer_s32_224",
        "resnest14d",
        "edgenext_xx_small",
        "beit_base_patch16_224",
    ),
)


@pytest.mark.parametrize(
    "name",
    [*SMALL_TIMM_MODELS, *(pytest.param(name, marks=needs_download) for name in TIMM_FAMILIES)],
)
def test_a_timm_model_matches(name):
    torch.manual_seed(0)
    model = pytest.importorskip("timm").create_model(name, drop_path_rate=0.0).double()
    # PyTorch's gradient of hardsigmoid has 1/6 in f32, even in f64.
    assert_module_matches(model, randn(2, *model.default_cfg["input_size"]), tolerance=1e-6)


SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@needs_download
@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilbert-base-uncased",
        "sentence-transformers/all-MiniLM-L6-v2",
        "distilbert/distilgpt2",
        SMOLLM,
        "google-t5/t5-small",
        "openai/whisper-tiny",
        "google/vit-base-patch16-224",
        "facebook/dinov2-small",
        "facebook/detr-resnet-50",
    ],
)
def test_a_pretrained_model_matches(name):
    # In f32, a few of a ResNet's ReLUs fall on the other side of 0, which moves its gradients.
    dtype = torch.float64 if "resnet" in name else torch.float32
    model = transformers.AutoModel.from_pretrained(name, dtype=dtype)
    inputs = {
        key: x.to(dtype) if x.is_floating_point() else x
        for key, x in make_inputs(model, 224).items()
    }
    assert_module_matches(model, tolerance=2e-3, **inputs)


@needs_download
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", SMOLLM, "google-t5/t5-small"])
def test_a_pretrained_model_generates_the_same_tokens(name):
    kind = "AutoModelForSeq2SeqLM" if "t5" in name else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer("translate English to German: The house is small, and", return_tensors="pt")
    assert_generation_matches(model, dict(inputs), max_new_tokens=30)


@needs_download
def test_pretrained_whisper_generates_the_same_tokens():
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    assert_generation_matches(
        model, {"input_features": randn(1, 80, 3000).float()}, max_new_tokens=12
    )


@needs_download
def test_pretrained_lora_training_matches():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float64)
    # At 0.1 the loss diverges, and a change of 1e-7 in the weights moves it by 1e-3.
    assert_lora_training_matches(model, learning_rate=0.01)


@needs_download
def test_the_examples_learn_and_answer(server, capsys):
    import chat
    import finetune

    finetune.main(["--server", server.address])
    assert int(capsys.readouterr().out.split()[-1].rstrip("%")) >= 95
    chat.main(["--server", server.address, "--tokens", "12"])
    assert "Paris" in capsys.readouterr().out
