"""Real diffusers pipelines with tiny random models, and the arguments for which each makes one small sample."""

import diffusers
import transformers
from tokenizers import Tokenizer, models

WIDTH, VOCAB = 16, 20
PICTURE = {"height": 32, "width": 32}


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCAB)}, unk_token="w1"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", model_max_length=77)


def clip(class_name="CLIPTextModel"):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 8, "num_attention_heads": 2, "projection_dim": WIDTH}
    config = transformers.CLIPTextConfig(num_hidden_layers=1, vocab_size=VOCAB, bos_token_id=1, eos_token_id=2, **sizes)
    return getattr(transformers, class_name)(config)


def t5(family="T5", width=WIDTH):
    sizes = {"d_model": width, "d_ff": 8, "d_kv": 4, "num_heads": 2, "num_layers": 1, "vocab_size": VOCAB}
    return getattr(transformers, f"{family}EncoderModel")(getattr(transformers, f"{family}Config")(**sizes))


def vae(**settings):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.AutoencoderKL(block_out_channels=(8, 8), norm_num_groups=2, **blocks, **settings)


def unet(**settings):
    return diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(8, 8),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
        **{"cross_attention_dim": WIDTH} | settings,
    )


def stable_diffusion():
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    checker = StableDiffusionSafetyChecker(transformers.CLIPConfig(vision_config=sizes, projection_dim=8))
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = vae(), clip(), tokenizer(), unet(), scheduler, checker, transformers.CLIPImageProcessor()
    return diffusers.StableDiffusionPipeline(*parts), PICTURE


def stable_diffusion_xl():
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
    denoiser = unet(cross_attention_dim=2 * WIDTH, projection_class_embeddings_input_dim=WIDTH + 6 * 4, **added)
    encoders = clip(), clip("CLIPTextModelWithProjection"), tokenizer(), tokenizer()
    pipeline = diffusers.StableDiffusionXLPipeline(vae(), *encoders, denoiser, diffusers.EulerDiscreteScheduler())
    return pipeline, PICTURE | {"negative_prompt": "w4"}


def stable_diffusion_3():
    sizes = {"attention_head_dim": 4, "num_attention_heads": 2, "caption_projection_dim": 8, "num_layers": 2}
    widths = {"joint_attention_dim": 2 * WIDTH, "pooled_projection_dim": 2 * WIDTH, "in_channels": 4, "out_channels": 4}
    denoiser = diffusers.SD3Transformer2DModel(sample_size=16, **sizes, **widths)
    encoders = [clip("CLIPTextModelWithProjection"), tokenizer(), clip("CLIPTextModelWithProjection"), tokenizer()]
    parts = denoiser, diffusers.FlowMatchEulerDiscreteScheduler(), vae(shift_factor=0.1), *encoders
    return diffusers.StableDiffusion3Pipeline(*parts, t5(width=2 * WIDTH), tokenizer()), PICTURE


def flux():
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "axes_dims_rope": (2, 2, 4), "in_channels": 16}
    widths = {"joint_attention_dim": WIDTH, "pooled_projection_dim": WIDTH}
    denoiser = diffusers.FluxTransformer2DModel(
        num_layers=2, num_single_layers=2, guidance_embeds=True, **sizes, **widths
    )
    parts = vae(shift_factor=0.1), clip(), tokenizer(), t5(), tokenizer(), denoiser
    return diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), *parts), PICTURE


def wan():
    sizes = {"attention_head_dim": 12, "num_attention_heads": 2, "ffn_dim": 8, "freq_dim": 8, "rope_max_seq_len": 32}
    denoiser = diffusers.WanTransformer3DModel(num_layers=1, text_dim=WIDTH, **sizes)
    autoencoder = diffusers.AutoencoderKLWan(base_dim=2, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.WanPipeline(tokenizer(), t5("UMT5"), autoencoder, scheduler, denoiser)
    return pipeline, PICTURE | {"num_frames": 5}
