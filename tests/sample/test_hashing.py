from beam_pipeline.sample import hashing


def test_positions_never_change():
    # printf 'order\0000\000cats/1.jpg' | b2sum -l 64
    assert hashing.position("order", 0, "cats/1.jpg") == 0x053ADEA74DADBE83
