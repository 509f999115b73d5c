"""The class names of published datasets whose files hold only labels, in label order."""

_MODELNET10 = "bathtub bed chair desk dresser monitor night_stand sofa table toilet"
_MODELNET40 = """
    airplane bathtub bed bench bookshelf bottle bowl car chair cone cup curtain desk door dresser
    flower_pot glass_box guitar keyboard lamp laptop mantel monitor night_stand person piano plant
    radio range_hood sink sofa stairs stool table tent toilet tv_stand vase wardrobe xbox
"""
_SCANOBJECTNN = (
    "bag bin box cabinet chair desk display door shelf table bed pillow sink sofa toilet"
)

CLASS_NAME_LISTS = {
    "modelnet10": tuple(_MODELNET10.split()),
    "modelnet40": tuple(_MODELNET40.split()),
    "scanobjectnn": tuple(_SCANOBJECTNN.split()),
}
