// Makes elements. Names from the data only ever become text nodes.

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function html(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}
