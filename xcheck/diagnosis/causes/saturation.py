from xcheck.diagnosis.remedy import Remedy, Wording


class Saturation(Remedy):
    """Sums of u8 x s8 products that are held in 16 bits."""

    id = "saturation"
    order = 11
    share = 0.85  # the precise mode changes nothing else, so a smaller gain is proof enough
    wording = Wording(
        "loses accuracy because its int8 products saturate, as they do on x86 CPUs without VNNI",
        "Or quantize the weights to 7 bits (reduce_range), or use a CPU with VNNI.",
    )
