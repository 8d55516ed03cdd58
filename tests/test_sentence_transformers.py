"""A sentence-transformers folder is sized as the library itself loads and runs it."""

import importlib
import json
import sys

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import dryfit

WIDTH, VOCAB, TOKENS = 16, 40, 12
TEXT = " ".join(["w5"] * TOKENS)
SIZES = {"hidden_size": WIDTH, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": VOCAB}
BERT = {"model_type": "bert", "num_hidden_layers": 1, "max_position_embeddings": 64, **SIZES}
QWEN = {"model_type": "qwen3", "num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 8, **SIZES}
T5 = {"model_type": "t5", "d_model": WIDTH, "d_ff": 24, "d_kv": 8, "num_heads": 2, "num_layers": 1, "vocab_size": VOCAB}
OLD_POOLING = {"word_embedding_dimension": WIDTH, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}


def library():
    """Imports it late, since every worker collects this file."""
    return importlib.import_module("sentence_transformers")


def layers(package="sentence_transformer"):
    return importlib.import_module(f"sentence_transformers.{package}.modules")


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCAB)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", unk_token="w1")


def backbone(folder, settings, class_name, **options):
    config = transformers.AutoConfig.for_model(**settings)
    getattr(transformers, class_name)(config).save_pretrained(folder / "backbone")
    tokenizer().save_pretrained(folder / "backbone")
    return layers().Transformer(str(folder / "backbone"), **options)


def write(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(json.dumps(content))


def old_folder(folder, config=BERT, path="", **others):
    """Writes the files of an early release, which has other names for the types and the settings."""
    write(folder / path, "config.json", config)
    write(folder / path, "sentence_bert_config.json", {"max_seq_length": 20})
    listed = {path: "Transformer"}
    for index, (kind, settings) in enumerate(({"Pooling": OLD_POOLING} | others).items(), start=1):
        listed[f"{index}_{kind}"] = kind
        write(folder, f"{index}_{kind}/config.json", settings)
    entries = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in listed.items()]
    write(folder, "modules.json", entries)
    return folder


def every_dense_layer(folder):
    settings = BERT | {"num_hidden_layers": 2, "output_hidden_states": True}
    chain = [
        backbone(folder, settings, "BertForMaskedLM"),
        layers().WeightedLayerPooling(WIDTH, num_hidden_layers=2, layer_start=1),
        layers().CNN(WIDTH, out_channels=4),
        layers().Pooling(12, layers().Pooling.POOLING_MODES),
        layers().Dense(72, 20, use_residual=True),
        layers().LayerNorm(20),
        layers().Dropout(),
        layers().Normalize(),
    ]
    return library().SentenceTransformer(modules=chain)


def pooled(settings, class_name):
    return lambda folder: library().SentenceTransformer(
        modules=[backbone(folder, settings, class_name), layers().Pooling(WIDTH)]
    )


def static(_):
    return library().SentenceTransformer(
        modules=[layers().StaticEmbedding(tokenizer(), embedding_dim=8), layers().Dense(8, 4)]
    )


def splade_with_router(folder):
    documents = [
        backbone(folder, BERT, "BertForMaskedLM", transformer_task="fill-mask"),
        layers("sparse_encoder").SpladePooling(),
    ]
    router = layers().Router.for_query_document(
        [layers("sparse_encoder").SparseStaticEmbedding(tokenizer())], documents
    )
    return library().SparseEncoder(modules=[router])


def autoencoded(folder):
    coder = layers("sparse_encoder").SparseAutoEncoder(WIDTH, 64, k=4, k_aux=8)
    return library().SparseEncoder(modules=[backbone(folder, BERT, "BertModel"), layers().Pooling(WIDTH), coder])


def cross_encoder(folder):
    return library().CrossEncoder(
        modules=[backbone(folder, BERT, "BertModel", transformer_task="sequence-classification")]
    )


KINDS = {
    "dense layers": every_dense_layer,
    "t5's encoder": pooled(T5, "T5ForConditionalGeneration"),
    "a decoder without its head": pooled(QWEN, "Qwen3ForCausalLM"),
    "static": static,
    "splade with a router": splade_with_router,
    "sparse autoencoder": autoencoded,
    "cross-encoder": cross_encoder,
}


@pytest.mark.parametrize("kind", KINDS)
def test_parameters_and_flops_are_the_librarys(kind, tmp_path):
    real = KINDS[kind](tmp_path).eval()
    real.save_pretrained(str(tmp_path / "saved"), create_model_card=False)
    with torch.inference_mode(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        real(real.preprocess([TEXT] * 3, task="document"))
    result = dryfit.profile(tmp_path / "saved", batch=3, seq=TOKENS)
    assert result.params == sum(parameter.numel() for parameter in real.parameters())
    assert result.forward_flops == counter.get_total_flops()
    assert dryfit.profile(tmp_path / "saved", mode="train", batch=2, seq=TOKENS).trainable_params == result.params


@pytest.mark.parametrize("path", ["", "0_Transformer"])
def test_an_old_folder_needs_no_library_and_gives_its_own_length(path, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    dense = {"in_features": 2 * WIDTH, "out_features": 100, "bias": False}
    config = BERT | {"architectures": ["BertForMaskedLM"], "dtype": "bfloat16"}
    result = dryfit.profile(old_folder(tmp_path, config, path, Dense=dense))
    bert = transformers.BertModel(transformers.AutoConfig.for_model(**BERT))
    assert result.params == bert.num_parameters() + 2 * WIDTH * 100 == result.param_bytes / 2
    assert result.workload.seq == 20


def test_the_librarys_own_model_and_its_folder_need_the_same_memory(tmp_path):
    real = pooled(BERT, "BertModel")(tmp_path)
    real.save_pretrained(str(tmp_path / "saved"), create_model_card=False)
    own, folder = (dryfit.memory(model, batch=4096) for model in (real, tmp_path / "saved"))
    assert own.workload.seq == folder.workload.seq == 64
    assert folder.peak_allocated_bytes == pytest.approx(own.peak_allocated_bytes, rel=0.02)


def test_a_saved_adapter_lies_on_its_base(tmp_path):
    import peft

    real = pooled(BERT, "BertModel")(tmp_path)
    real.add_adapter(peft.LoraConfig(r=2, target_modules=["key"]))
    real.save_pretrained(str(tmp_path / "saved"), create_model_card=False)
    result = dryfit.profile(tmp_path / "saved", mode="train")
    assert (result.params, result.trainable_params) == (sum(map(torch.numel, real.parameters())), 2 * 2 * WIDTH)


def test_training_embeds_two_texts_for_each_sample(tmp_path):
    trained = dryfit.profile(old_folder(tmp_path), mode="train", batch=4)
    similarities = 2 * 4 * 4 * 2 * WIDTH
    assert trained.forward_flops == dryfit.profile(tmp_path, batch=8).forward_flops + similarities
    assert any("pair of texts" in line for line in trained.assumptions)


def test_lora_adapts_the_transformer_as_peft_would(tmp_path):
    result = dryfit.profile(old_folder(tmp_path), mode="train", lora=2, checkpointing=True)
    assert result.trainable_params == 2 * 2 * 2 * WIDTH  # the query and the value, two matrices each


def test_the_config_alone_is_the_transformer_alone(tmp_path):
    old_folder(tmp_path, QWEN | {"architectures": ["Qwen3ForCausalLM"]})
    assert dryfit.profile(tmp_path / "config.json", seq=4).params == dryfit.profile(tmp_path).params + VOCAB * WIDTH
    with pytest.raises(dryfit.DryfitError, match=r"does not generate.*config\.json"):
        dryfit.profile(tmp_path, mode="generate")


def test_a_changed_module_is_traced_again(tmp_path):
    before = dryfit.profile(old_folder(tmp_path, Dense={"in_features": 2 * WIDTH, "out_features": 1})).params
    write(tmp_path, "2_Dense/config.json", {"in_features": 2 * WIDTH, "out_features": 2})
    assert dryfit.profile(tmp_path).params == before + 2 * WIDTH + 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("modules.json", [{"path": "", "type": "custom_st.Transformer"}], "'custom_st.Transformer'.*will not import"),
        ("modules.json", [{"path": "", "type": "sentence_transformers.models.Novel"}], "Novel"),
        ("modules.json", [{"path": "..", "type": "sentence_transformers.models.Dense"}], "outside"),
        (
            "modules.json",
            [{"path": "gone", "type": "sentence_transformers.models.Dense"}],
            "gone/config.json is missing",
        ),
        ("modules.json", [{"path": "", "type": "sentence_transformers.models.Normalize"}] * 65, "limit of 64"),
        ("modules.json", {"path": ""}, r"modules\.json is not a list"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "1_Pooling.*median"),
        ("1_Pooling/config.json", [], "1_Pooling/config.json holds no JSON object"),
    ],
)
def test_a_faulty_file_is_named(name, content, message, tmp_path):
    write(old_folder(tmp_path), name, content)
    with pytest.raises(dryfit.DryfitError, match=message):
        dryfit.profile(tmp_path)
