about: Crafter, as published, at size 200M
extends: _pixels
train:
  run: {log_every: 2500, eval_every: 5000}
  model: {size: 200M}
  env:
    id: rl_tools.suites.crafter:make
    kwargs: {task: reward}
    count: 1
    time_limit: 1000
    log_info:
      achievement_collect_coal: max
      achievement_collect_diamond: max
      achievement_collect_drink: max
      achievement_collect_iron: max
      achievement_collect_sapling: max
      achievement_collect_stone: max
      achievement_collect_wood: max
      achievement_defeat_skeleton: max
      achievement_defeat_zombie: max
      achievement_eat_cow: max
      achievement_eat_plant: max
      achievement_make_iron_pickaxe: max
      achievement_make_iron_sword: max
      achievement_make_stone_pickaxe: max
      achievement_make_stone_sword: max
      achievement_make_wood_pickaxe: max
      achievement_make_wood_sword: max
      achievement_place_furnace: max
      achievement_place_plant: max
      achievement_place_stone: max
      achievement_place_table: max
      achievement_wake_up: max
