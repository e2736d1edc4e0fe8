about: The defaults, for about 10,000 simulations of your own; two moons if you name none
train:
  data: {task: two_moons}
  eval: {draws: 1000}
