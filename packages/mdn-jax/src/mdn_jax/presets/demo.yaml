about: Two moons, a posterior with two thin crescents, in under a minute
train:
  data: {task: two_moons}
