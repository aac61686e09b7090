import onnx

from tests import support


def parse(text, **constants):
    model = support.parse(text, **constants)
    model.opset_import.append(onnx.helper.make_opsetid("my", 1))
    return model


def run(op_type, *inputs, symbolic=True, **options):
    """The outputs of one node in the domain `my`, proven to have run on nxrt."""
    model, feeds = support.one_node(op_type, *inputs, domain="my", symbolic=symbolic, **options)
    return support.nxrt_session(model).run(None, feeds)
